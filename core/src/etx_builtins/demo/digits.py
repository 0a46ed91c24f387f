"""``demo:digits``: a small trained network that needs no download.

It was trained by ``core/scripts/train_digits.py`` on the Optical Recognition of Handwritten Digits data set
(E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

from __future__ import annotations

from importlib import resources

import safetensors.torch
import torch
from torch import nn

from etx.errors import UsageError
from etx.spec.metrics import Labelled
from etx.spec.records import Model


class Digits(nn.Module):
    """A classifier of 8x8 images of digits, with pixel values from 0 to 1. Every backend supports its operators."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(x).reshape(-1, 128))


def stored() -> dict[str, torch.Tensor]:
    """Return the stored weights and samples."""
    return safetensors.torch.load(resources.files(__package__).joinpath("digits.safetensors").read_bytes())


def load(name: str) -> Model:
    if name != "digits":
        raise UsageError(f"There is no model demo:{name}.", "Did you mean demo:digits?", code="bad-model")
    tensors = stored()
    with torch.device("meta"):  # A random initialization would advance the caller's random generator.
        module = Digits()
    weights = {key.removeprefix("weights."): value for key, value in tensors.items() if key.startswith("weights.")}
    module.load_state_dict(weights, assign=True)
    calibration, held_out = ([(image[None] / 16,) for image in tensors[key]] for key in ("calibration", "held_out"))
    evaluation = list(map(Labelled, held_out, tensors["held_out_labels"].tolist()))
    return Model(module.eval(), calibration[0], calibration=calibration, evaluation=evaluation)
