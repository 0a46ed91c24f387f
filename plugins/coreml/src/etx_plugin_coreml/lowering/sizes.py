"""Declare the dynamic sizes of a partition's inputs to Core ML, as ranges or as a list of shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import etx
from etx_plugin_coreml import _compat
from etx_plugin_coreml._compat import ct
from etx_plugin_coreml.options import IOS_18, Options

Size = int | torch.SymInt
_MOST_SHAPES, _LARGEST_SIZE = 128, 2**31 - 1
_USE_RANGES = "Use -O shapes=range"


def _ranges(sizes: Sequence[Size]) -> dict[Any, tuple[int, int]]:
    """Return the bounds of each symbol. Tracing takes a size to be at least 2, and a program still runs at 1."""
    found = {k: x for size in sizes if not isinstance(size, int) for k, x in _compat.declared_ranges(size).items()}
    return {symbol: (low if low > 2 else 1, int(min(high, _LARGEST_SIZE))) for symbol, (low, high) in found.items()}


def _at(size: Size, values: Mapping[Any, int]) -> int:
    return size if isinstance(size, int) else int(_compat.expression(size).subs(values))


def may_be_zero(size: Size) -> bool:
    return _at(size, {symbol: low for symbol, (low, _) in _ranges([size]).items()}) < 1


def declare(shapes: Sequence[Sequence[Size]], options: Options) -> list[Any]:
    """Return each shape in the form that ``ct.TensorType`` takes. The example's shape is Core ML's default."""
    dynamic = [shape for shape in shapes if _ranges(shape)]
    if options.shapes == "range" or not dynamic:
        return [[size if isinstance(size, int) else _range(size) for size in shape] for shape in shapes]
    if len(dynamic) > 1 and options.target < IOS_18:
        raise etx.UsageError(
            f"A Core ML partition has {len(dynamic)} inputs of dynamic size, and iOS {options.target} can enumerate "
            "the shapes of only one.",
            f"{_USE_RANGES}, or -O target={IOS_18}.",
            code="bad-option",
        )
    ranges = _ranges([size for shape in shapes for size in shape])
    symbols = sorted(ranges, key=str)
    if (count := math.prod(high - low + 1 for low, high in ranges.values())) > _MOST_SHAPES:
        raise etx.UsageError(
            f"The dynamic sizes allow {count:,} shapes, and Core ML can enumerate {_MOST_SHAPES}.",
            f"{_USE_RANGES}, or allow fewer sizes, as with a dimension of 16 * torch.export.Dim('n', max=32).",
            code="bad-option",
        )
    choices = itertools.product(*(range(ranges[symbol][0], ranges[symbol][1] + 1) for symbol in symbols))
    assignments = (dict(zip(symbols, choice, strict=True)) for choice in choices)
    every = (tuple(tuple(_at(size, values) for size in shape) for shape in shapes) for values in assignments)
    rows = [row for row in dict.fromkeys(every) if min(map(min, row)) > 0]
    return [
        ct.EnumeratedShapes(list(listed), list(map(_compat.example_size, shape))) if len(set(listed)) > 1 else listed[0]
        for shape, listed in zip(shapes, zip(*rows, strict=True), strict=True)
    ]


def _range(size: torch.SymInt) -> Any:
    low, high = _compat.bounds(_compat.expression(size), _ranges([size]))
    return ct.RangeDim(max(low, 1), min(high, _LARGEST_SIZE), _compat.example_size(size))
