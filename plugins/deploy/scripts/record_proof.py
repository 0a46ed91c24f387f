"""Write the programs and answers on which an emulator is proved. Run it on a real processor, with the XNNPACK plugin
and the oldest ExecuTorch that etx supports.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

import etx
from etx_plugin_deploy.runners.proof import FOLDER


class Layers(nn.Module):
    """One of each kind of matrix kernel, with many rows and with one."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1)
        )
        self.many, self.one = nn.Linear(64, 24), nn.Linear(64, 24)

    def forward(self, image: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.convolutions(image), self.many(rows), self.one(rows[:1])


def main() -> None:
    torch.manual_seed(0)
    model, inputs = Layers().eval(), (torch.randn(1, 8, 8, 8), torch.randn(20, 64))
    answers = {"image": inputs[0].numpy(), "rows": inputs[1].numpy()}
    for name in ("fp32", "int8-static", "int8-dynamic", "int4-grouped"):
        recipe = f"xnnpack/{name}"
        # Without the rewrites, so that each layer stays what it is.
        passes = next(spec.passes for spec in etx.list_recipes() if spec.name == recipe)
        result = etx.export(model, inputs, recipe, calibration=[inputs], skip_passes=passes)
        (FOLDER / f"{name}.pte").write_bytes(result.buffer)
        outputs = etx.Program(result.buffer, result.manifest)(*inputs)
        answers |= {f"{name}.{index}": output.numpy() for index, output in enumerate(outputs)}
    np.savez_compressed(FOLDER / "answers.npz", allow_pickle=False, **answers)


if __name__ == "__main__":
    main()
