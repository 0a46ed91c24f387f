"""What each shared pass gains on the NPUs: a small network of its kind, without the pass and with it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import etx

ARM, SAMSUNG = "arm/ethos-u55-int8", "samsung/preview-a8w8"


class Block(nn.Module):
    """``middle(block, x)`` between two linears, on 16 tokens."""

    def __init__(self, middle: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.norm, self.matrix = nn.BatchNorm1d(64), nn.Parameter(torch.randn(64, 64) / 8)
        self.norm.running_var = torch.rand(64) + 0.5
        self.middle = middle

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(self.middle(self, self.first(x)))


MIDDLES: dict[str, tuple[str, Callable[[Any, torch.Tensor], torch.Tensor]]] = {
    "linears": ("`x @ weight`", lambda block, x: x.relu() @ block.matrix),
    "simplify": (
        "Sinusoidal positions",
        lambda _, x: x + torch.sin(torch.arange(16.0)[:, None] * torch.exp(torch.arange(64.0) * -0.1)),
    ),
    "batch-norm": ("A linear with a batch norm", lambda block, x: block.norm(x).relu()),
    "gelu": ("GELU written with `erf`", lambda _, x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
    "first-token": ("A residual block, of which one token is read", lambda block, x: (x + block.inner(x.relu()))[:1]),
}


def figures(model: nn.Module, recipe: str, name: str, is_on: bool) -> tuple[str, str]:
    """The cycles or the forecast partitions, and the SQNR."""
    torch.manual_seed(1)
    samples = [(torch.randn(16, 64),) for _ in range(8)]
    chosen: dict[str, Any] = {"passes": [], "skip_passes": ["common/equalize", "common/gptq"]}
    chosen["passes" if is_on else "skip_passes"].append(f"common/{name}")
    try:
        manifest = etx.export(model, samples[0], recipe, calibration=samples, **chosen).manifest
    except etx.ExportError:
        return "fails", "none"
    cost = manifest["estimates"]["cycles"] if recipe == ARM else manifest["backend"]["forecast"]["partitions"]
    return f"{cost:,}", f"{manifest['verification']['sqnr_db']:.1f}"


def main() -> None:
    print("| Pass | On | U55-128 cycles | SQNR, dB | ENN partitions | SQNR, dB |\n|---|---|---|---|---|---|")
    for name, (title, middle) in MIDDLES.items():
        torch.manual_seed(0)
        model = Block(middle).eval()
        cells = [
            f"{without} → {with_pass}"
            for recipe in (ARM, SAMSUNG)
            for without, with_pass in zip(*(figures(model, recipe, name, on) for on in (False, True)), strict=True)
        ]
        print(f"| `common/{name}` | {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main()
