"""Recurrent layers, istft and instance norm on one thread, beside eager PyTorch and ONNX Runtime."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime
import torch
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from torch import nn

import etx

ROUNDS = 100
Inputs = tuple[torch.Tensor, ...]


class Outputs(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)[0]


class Inverse(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(512))

    def forward(self, real: torch.Tensor, imag: torch.Tensor) -> torch.Tensor:
        return torch.istft(torch.complex(real, imag), 512, 128, window=self.window)


def recurrent(kind: Any, width: int, hidden: int, steps: int = 1000) -> tuple[nn.Module, Inputs]:
    return Outputs(kind(width, hidden)).eval(), (torch.randn(steps, 1, width),)


def normalized(channels: int) -> tuple[nn.Module, Inputs]:
    first, last = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
    layers = nn.Sequential(first, nn.InstanceNorm2d(channels, affine=True), nn.ReLU(), last)
    return layers.eval(), (torch.randn(1, channels, 64, 64),)


def exported(model: nn.Module, inputs: Inputs, recipe: str = "xnnpack/fp32", **options: Any) -> Callable[[], Any]:
    result = etx.export(model, inputs, recipe, options=options)
    program = etx.Program(result.buffer, result.manifest)
    return lambda: program(*inputs)


def on_onnx_runtime(model: nn.Module, inputs: Inputs) -> Callable[[], Any] | None:
    if isinstance(model, Inverse):  # ONNX has no such operator.
        return None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    saved = torch.onnx.export(model, inputs, dynamo=True, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(saved, settings)
    feed = {item.name: x.numpy() for item, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def medians(functions: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """In seconds. They take turns, so that a slow spell of the machine falls on all."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    _unsafe_reset_threadpool(1)
    cases = [recurrent(nn.LSTM, 16, 32, steps) for steps in (10, 1000)]
    short, long = medians([lambda case=case: etx.export(*case, "xnnpack/fp32") for case in cases], 5)
    print(
        f"Export of LSTM(16, 32), verified: {short:.1f} s for 10 steps, {long:.1f} s for 1,000 ({long / short:.2f}).\n"
    )
    print("| Model | Eager, ms | `fp32` | With `cpu=avx2` | `int8-dynamic` | ONNX Runtime |\n|---|---|---|---|---|---|")
    for name, (model, inputs) in {
        "`LSTM(16, 32)`": recurrent(nn.LSTM, 16, 32),
        "`LSTM(80, 256)`": recurrent(nn.LSTM, 80, 256),
        "`LSTM(256, 512)`": recurrent(nn.LSTM, 256, 512),
        "`GRU(16, 32)`": recurrent(nn.GRU, 16, 32),
        "`istft` of one second": (Inverse(), tuple(torch.randn(2, 1, 257, 126))),
        "Instance norm, 16 channels": normalized(16),
        "Instance norm, 64 channels": normalized(64),
    }.items():
        functions = [
            torch.no_grad()(lambda model=model, inputs=inputs: model(*inputs)),
            exported(model, inputs),
            exported(model, inputs, cpu="avx2") if isinstance(model, nn.Sequential) else None,
            exported(model, inputs, "xnnpack/int8-dynamic") if isinstance(model, Outputs) else None,
            on_onnx_runtime(model, inputs),
        ]
        eager, *others = medians([function for function in functions if function], ROUNDS)
        cells = [f"{others.pop(0) / eager:.2f}" if function else "" for function in functions[1:]]
        print(f"| {name} | {eager * 1e3:.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
