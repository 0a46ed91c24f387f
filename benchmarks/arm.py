"""Activations on Arm: etx against ExecuTorch's own recipes, in cycles and in accuracy."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Callable

import torch
from executorch.backends.arm.recipes.arm_recipe_types import ArmRecipeType
from executorch.export import ExportRecipe, export
from torch import nn
from torch.nn import functional

import etx
from etx.registry.quiet import no_logs
from etx_plugin_arm import runner
from etx_plugin_arm.targets import TARGETS

Function = Callable[[torch.Tensor], torch.Tensor]

COMPOSITES: dict[str, Function] = {
    "sigmoid": torch.sigmoid,
    "x·sigmoid(1.702x)": lambda x: x * torch.sigmoid(1.702 * x),
    "x + sin²x": lambda x: x + torch.sin(x) ** 2,
    "log(1 + exp x)": lambda x: torch.log(1 + torch.exp(x)),
    "mish": functional.mish,
}
WIDE, POSITIVE = (-4.0, 4.0), (0.1, 8.0)
TABLES: dict[str, tuple[Function, tuple[float, float]]] = {
    **{name: (getattr(torch, name), POSITIVE) for name in ("log", "rsqrt", "reciprocal")},
    "pow 2.5": (lambda x: x**2.5, POSITIVE),
    **{name: (getattr(torch, name), WIDE) for name in ("exp", "erf", "tanh", "sigmoid", "sin", "cos", "floor", "ceil")},
    **{name: (getattr(functional, name), WIDE) for name in ("hardsigmoid", "hardswish", "gelu")},
    "gelu, tanh form": (lambda x: functional.gelu(x, approximate="tanh"), WIDE),
}


class Apply(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def theirs(model: nn.Module, samples: list[tuple[torch.Tensor]], kind: ArmRecipeType) -> tuple[bytes, list[int]]:
    """The program, and the cycles that Vela printed for each partition."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        buffer = export(model, samples, ExportRecipe.get_recipe(kind)).get_pte_buffer()
    return bytes(buffer), [int(cycles) for cycles in re.findall(r"Total cycles\s+(\d+)", printed.getvalue())]


def run(program: bytes, x: torch.Tensor) -> torch.Tensor:
    return runner.create(TARGETS["tosa-int8"], None).load(program, "forward")([x])[0]


def composites() -> list[str]:
    rows = ["| Activation | Partitions | U55-128 cycles | SQNR, dB |", "|---|---|---|---|"]
    for name, function in COMPOSITES.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), Apply(function), nn.Conv2d(16, 16, 3, padding=1)).eval()
        samples, x = [(torch.randn(1, 16, 32, 32),) for _ in range(8)], torch.randn(1, 16, 32, 32)
        data = {"calibration": samples, "evaluation": [(x,)], "skip_passes": ["common/equalize", "common/gptq"]}
        ours = etx.export(model, samples[0], "arm/ethos-u55-int8", **data).manifest
        cycles = theirs(model, samples, ArmRecipeType.ETHOS_U55_INT8)[1]
        expected = model(x).detach()
        error = run(theirs(model, samples, ArmRecipeType.TOSA_INT8)[0], x) - expected
        rows.append(
            f"| {name} | {len(cycles)} → {ours['delegation']['partitions']} "
            f"| {sum(cycles):,} → {ours['estimates']['cycles']:,} "
            f"| {20 * torch.log10(expected.norm() / error.norm()):.1f} → {ours['verification']['sqnr_db']:.1f} |"
        )
    return rows


def tables() -> list[str]:
    """Against the quantized function, so that the table's error is not mixed with that of the scales."""
    rows = ["| Function | Range | Largest error, in output steps |", "|---|---|---|"]
    for name, (function, (low, high)) in TABLES.items():
        model, x = Apply(function).eval(), torch.linspace(low, high, 65536)[None]
        options = {"quantized_io": True}
        edges = etx.export(model, (x,), "arm/tosa-a16w8", options=options, calibration=[(x,)], verify=False)
        (source,), (result,) = (edges.manifest["methods"]["forward"][key] for key in ("inputs", "outputs"))
        real = (x / source["scale"]).round().clamp(-32767, 32767) * source["scale"]
        exact = (function(real.double()) / result["scale"]).clamp(-32767, 32767)
        ours = etx.Program(edges.buffer, edges.manifest)(x)
        found = (run(theirs(model, [(x,)], ArmRecipeType.TOSA_A16W8)[0], x), ours)
        errors = [((y / result["scale"]).round() - exact).abs().max() for y in found]
        rows.append(f"| {name} | {low:g} to {high:g} | {errors[0]:.2f} → {errors[1]:.2f} |")
    return rows


if __name__ == "__main__":
    with no_logs(), warnings.catch_warnings(action="ignore"):
        lines = [*composites(), "", *tables()]
    print("ExecuTorch → etx", *lines, sep="\n")
