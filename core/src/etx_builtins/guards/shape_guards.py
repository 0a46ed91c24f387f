"""Find the sizes at which a shape guard fails. Guards are tracing's assumptions, which ExecuTorch never checks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from etx._compat import torch_compat
from etx.errors import ExportError
from etx.graph import programs
from etx.program.signature import Axis, TensorSpec
from etx_builtins.guards import _compat

# A guard is evaluated at every point of a box of sizes. These limit the points in a box, and the number of boxes.
_BOX_POINTS, _MOST_BOXES = 1 << 18, 1 << 11
# A branch may have no effect at one size, so each guard is tried at several sizes, and at more if a call is cheap.
_FEW_SIZES, _MANY_SIZES, _CHEAP_PRODUCTS, _CHEAP_ELEMENTS = 3, 24, 1e6, 1e5
# The NumPy equivalent of each function that torch uses in a guard.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    **dict.fromkeys(("PowByNatural", "FloatPow", "Pow"), np.float_power),
    **dict.fromkeys(("ToFloat", "Identity"), np.positive),
    **dict.fromkeys(("FloorToInt", "floor"), np.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), np.ceil),
    **{"RoundToInt": np.round, "OpaqueUnaryFn_sqrt": np.sqrt, "OpaqueUnaryFn_log2": np.log2, "Abs": np.abs},
    **{"Equality": np.equal, "Unequality": np.not_equal, "Not": np.logical_not},
    **{"LessThan": np.less_equal, "StrictLessThan": np.less},
    **{"GreaterThan": np.greater_equal, "StrictGreaterThan": np.greater},
    **{"Add": np.add, "Mul": np.multiply, "And": np.logical_and, "Or": np.logical_or},
    **{"Max": np.maximum, "Min": np.minimum},
}

# The lowest and the highest value of each symbol.
Box = dict[Any, tuple[int, int]]


def suspect_sizes(program: ExportedProgram, inputs: Sequence[TensorSpec]) -> list[dict[str, int]]:
    """Return several sizes for each guard that is false somewhere in the declared ranges.

    Each size is given as a number of steps from the dimension's minimum. Most guards concern only strides, so
    verification tests these sizes, and the model is not refused.
    """
    names, ranges, traced, guards = {}, {}, {}, []
    for spec, node in zip(inputs, programs.user_inputs(program), strict=True):
        for axis, size in zip(spec.shape, node.meta["val"].shape, strict=True):
            if isinstance(axis, Axis):
                expression = torch_compat.size_expression(size)
                (symbol,) = expression.free_symbols
                first = (axis.min - int(expression.subs(symbol, 0))) // axis.step
                names[symbol], ranges[symbol] = axis.name, (first, first + len(axis.sizes) - 1)
                traced[symbol] = first + ((torch_compat.size_hint(size) or axis.max) - axis.min) // axis.step
                guards = _compat.guards(size)
    guards = [guard for guard in dict.fromkeys(guards) if guard.free_symbols and guard.free_symbols <= set(names)]
    # Verification tries the smallest and the largest sizes anyway.
    bounds = [{symbol: ends[end] for symbol, ends in ranges.items()} for end in (0, 1)]
    points = list(bounds)
    elements = sum(math.prod(spec.largest) for spec in inputs)
    is_cheap = guards and elements < _CHEAP_ELEMENTS and programs.products(program) < _CHEAP_PRODUCTS
    wanted = _MANY_SIZES if is_cheap else _FEW_SIZES
    for index, guard in enumerate(guards):
        # The model reaches this branch only if it takes the earlier branches as it did when it was traced.
        detours = functools.partial(_count_false, guards[:index])
        known = [point for point in points if not _holds(guard, point)]
        found, is_settled = _counterexamples(guard, ranges, traced, detours, wanted, 1 if known else _MOST_BOXES)
        if not (found or known or is_settled):
            raise _unproved(guard.xreplace({symbol: type(symbol)(name) for symbol, name in names.items()}))
        if found:
            own = operator.itemgetter(*guard.free_symbols)
            tried = {own(point) for point in known if detours(point) <= detours(found[0])}
            points += [point for point in found if own(point) not in tried][: max(wanted - len(tried), 0)]
    return [{names[s]: point[s] - ranges[s][0] for s in names} for point in points[len(bounds) :]]


def _unproved(guard: Any) -> ExportError:
    return ExportError(
        f"Tracing assumed {guard}, and there are too many sizes to prove that. The program may be wrong at others.",
        "Narrow the dynamic ranges, or make one of those axes static.",
        code="unproved-guard",
    )


def _counterexamples(
    guard: Any, ranges: Box, traced: dict[Any, int], detours: Callable[[dict[Any, Any]], Any], count: int, boxes: int
) -> tuple[list[dict[Any, int]], bool]:
    """Return about ``count`` sizes at which the guard is false, and whether the search reached a decision.

    It reaches none if the first ``boxes`` boxes hold no such size and do not cover the whole range. The size nearest to
    the example's comes first. The others are spread evenly from the farthest back to it.
    """
    symbols = sorted(guard.free_symbols, key=str)
    undecided = _undecided_boxes(guard, {symbol: ranges[symbol] for symbol in symbols}, traced)
    for box in itertools.islice(undecided, boxes):
        grids = np.meshgrid(*(np.arange(low, high + 1) for low, high in box.values()), indexing="ij")
        is_false = ~np.broadcast_to(_holds(guard, dict(zip(symbols, grids, strict=True))), grids[0].shape)
        if is_false.any():
            found = {symbol: grid[is_false] for symbol, grid in zip(symbols, grids, strict=True)}
            distances = np.sum([abs(values - traced[symbol]) for symbol, values in found.items()], axis=0)
            misses = np.broadcast_to(detours(traced | found), np.shape(distances))
            order = np.lexsort([distances, misses])[: (misses == misses.min()).sum()]
            chosen = dict.fromkeys(order[[0, *np.linspace(len(order) - 1, 0, count).round().astype(int)]])
            return [traced | {symbol: int(values[n]) for symbol, values in found.items()} for n in chosen], True
    return [], next(undecided, None) is None


def _undecided_boxes(guard: Any, box: Box, traced: dict[Any, int]) -> Iterator[Box]:
    """Yield the small boxes on which the guard must be evaluated, starting on the example's side.

    A box is halved until it is small, or until interval arithmetic proves the guard on it.
    """
    if math.prod(high - low + 1 for low, high in box.values()) <= _BOX_POINTS:
        yield box
    elif not _compat.is_always_true(guard, box):
        symbol = max(box, key=lambda symbol: box[symbol][1] - box[symbol][0])
        low, high = box[symbol]
        middle = (low + high) // 2
        for half in [(low, middle), (middle + 1, high)][:: 1 if traced[symbol] <= middle else -1]:
            yield from _undecided_boxes(guard, box | {symbol: half}, traced)


def _count_false(guards: Sequence[Any], sizes: dict[Any, Any]) -> Any:
    return sum(np.logical_not(_holds(guard, sizes)).astype(int) for guard in guards)


def _holds(guard: Any, sizes: dict[Any, Any]) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(_evaluate(guard, sizes), dtype=bool)


def _evaluate(expression: Any, sizes: dict[Any, Any]) -> Any:
    """Evaluate a sympy expression on numbers or arrays."""
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Atom:
        return (
            int(expression)
            if expression.is_Integer
            else float(expression)
            if expression.is_number
            else bool(expression)
        )
    values = [_evaluate(argument, sizes) for argument in expression.args]
    if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
        exact = np.vectorize(
            lambda *numbers: float(expression.func(*(number.item() for number in map(np.asarray, numbers))))
        )
        return exact(*values)
    return function(*values) if len(values) == 1 else functools.reduce(function, values)
