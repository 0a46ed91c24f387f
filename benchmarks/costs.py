"""Measure the rows of XNNPACK's table of costs: those of the emulated cores, and that of this machine.

``costs.py [QEMU]``, where QEMU gets SME right. Each figure is what two more of a layer add to a program.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.runtime import Runtime
from scipy.optimize import nnls
from torch import nn

import etx
from etx_plugin_xnnpack.costs import Costs

sys.path.append(str(Path(__file__).with_name("speed")))
import counting
import timing

_SIZE = 28
_TOKENS, _WIDTH = 128, 1024
# Channels, filters and taps.
_CONVOLUTIONS = [(c, f, taps) for c, f in ((32, 32), (128, 128), (256, 32), (32, 256)) for taps in (1, 3, 9)]


class _Repeated(nn.Module):
    """Convolutions of one input, each giving an output; or else a chain."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        super().__init__()
        self.first, self.parts = nn.MaxPool2d(2), nn.ModuleList(make() for _ in range(count))

    def forward(self, x: Any) -> Any:
        x, results = self.first(x), []
        for part in self.parts:
            results.append(y := part(x))
            x = y if y.shape == x.shape else x
        return [y[:, :, :1, :1] for y in results]


class _Calls(nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]


def _cost(make: Callable[[], Any], channels: int, qemu: str | None, dtype: Any = torch.float32) -> dict[str, float]:
    """For each pixel, by processor."""
    x = torch.randn(1, channels, 2 * _SIZE, 2 * _SIZE, dtype=dtype)
    (spec,) = (item for item in etx.list_recipes() if item.name == "xnnpack/fp32")
    settings: Any = {"verify": False, "skip_passes": spec.passes}
    programs = [etx.export(_Repeated(make, n).to(dtype).eval(), (x,), spec.name, **settings).buffer for n in (1, 3)]
    return {name: cost / _SIZE**2 for name, cost in _of_one_more(programs, x, qemu).items()}


def _of_one_more(programs: list[bytes], x: Any, qemu: str | None) -> dict[str, float]:
    """The programs have one layer and three."""
    found = {}
    for core in counting.CORES:
        measure: Any = counting.runner(core, qemu).measure
        found[core] = [measure(program, "forward", [x], 1, 0)["instructions"] for program in programs]
    timing.use_threads(1)
    loaded = [Runtime.get().load_program(program) for program in programs]
    calls = [functools.partial(program.load_method("forward").execute, [x]) for program in loaded]
    found["host"] = [min(times) * 1e6 for times in timing.interleaved(calls, 1)]
    return {name: (three - one) / 2 for name, (one, three) in found.items()}


def _int4_cost(qemu: str | None) -> dict[str, float]:
    """For each multiplication of a prompt's linears, by processor."""
    x = torch.randn(_TOKENS, _WIDTH)
    layers = (nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(count))).eval() for count in (1, 3))
    programs = [etx.export(model, (x,), "xnnpack/int4-per-channel", verify=False).buffer for model in layers]
    return {name: cost / _TOKENS / _WIDTH**2 for name, cost in _of_one_more(programs, x, qemu).items()}


def _convolution(channels: int, filters: int, taps: int) -> Callable[[], nn.Module]:
    kernel = {1: (1, 1), 3: (1, 3), 9: (3, 3)}[taps]
    return functools.partial(nn.Conv2d, channels, filters, kernel, padding=[size // 2 for size in kernel])


def main(qemu: str | None = None) -> None:
    cost = functools.partial(_cost, qemu=qemu)
    layers = [cost(_convolution(*case), case[0]) for case in _CONVOLUTIONS]
    terms = np.array([[c * f * (t == 1), c * f * t * (t > 1), f * t, c * t, f] for c, f, t in _CONVOLUTIONS], float)
    singles = {
        "depthwise": (cost(lambda: nn.Conv2d(128, 128, 3, padding=1, groups=128), 128), 128 * 9),
        "pointwise": (cost(lambda: _Calls(lambda x: x + x), 128), 128),
        "copy": (cost(lambda: _Calls(lambda x: torch.cat([x[:, 64:], x[:, :64]], 1)), 128), 2 * 128),
    }
    half = cost(_convolution(128, 128, 1), 128, dtype=torch.float16)
    int4 = _int4_cost(qemu)
    for name in layers[0]:
        measured = np.array([layer[name] for layer in layers])
        fitted, _ = nnls(terms / measured[:, None], np.ones(len(layers)))
        figures = [*fitted, *(found[name] / count for found, count in singles.values())]
        figures.append(half[name] / layers[_CONVOLUTIONS.index((128, 128, 1))][name])
        figures.append(int4[name])
        row = ", ".join(f"{value:.3g}" for _, value in zip(dataclasses.fields(Costs), figures, strict=True))
        print(f'"{name}": Costs({row}),  # Off by up to {np.abs(terms @ fitted / measured - 1).max():.0%}')


if __name__ == "__main__":
    main(*sys.argv[1:])
