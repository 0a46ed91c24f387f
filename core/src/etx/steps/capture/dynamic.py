"""Read the dynamic axes that the user asked for, and compare them with what the traced graph allows."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from etx import limits
from etx._compat import torch_compat
from etx.errors import ExportError, UsageError, suggest
from etx.graph import programs
from etx.job.request import DynamicAxis
from etx.program import structure
from etx.program.signature import Axis, TensorSpec, dtype_name, resized
from etx.steps.capture.inputs import Example

# This maps an input's name and one of its axes to a ``torch.export.Dim``.
Dims = dict[tuple[str, int], Any]


def requested(example: Example, dynamic_shapes: Any, flags: Sequence[DynamicAxis] = ()) -> Dims:
    """Return the dynamic axes that ``dynamic_shapes`` and the ``--dynamic`` flags ask for.

    Unlike in ``torch.export``, static inputs may be left out, and a nested tensor may be given by its dotted name.
    """
    entries = [(flag.name, {flag.axis: Dim.DYNAMIC(min=flag.min, max=flag.max)}) for flag in flags]
    if isinstance(dynamic_shapes, Mapping):
        entries += dynamic_shapes.items()
    elif isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(example.parameters):
        entries += zip((parameter.name for parameter in example.parameters), dynamic_shapes, strict=False)
    elif dynamic_shapes is not None:
        raise UsageError(
            "dynamic_shapes does not match the inputs.",
            'Write it as {"x": {0: Dim("batch", max=8)}}.',
            code="bad-dynamic-shapes",
        )
    names = list(example.tensors)
    places = {name: {"tensor": index} for index, name in enumerate(names)}
    places |= {parameter.name: parameter.structure for parameter in example.parameters}
    dims: Dims = {}
    for key, entry in entries:
        # The axes of a tensor are one level below it.
        for part in entry.values() if isinstance(entry, Mapping) else entry if isinstance(entry, tuple | list) else ():
            limits.check_nesting(f"dynamic_shapes of {key}", part)
        if key not in places:
            raise UsageError(
                f"A dynamic axis is asked for on {key}, which is no input.",
                suggest(str(key), names),
                code="bad-dynamic-shapes",
            )
        for index, axis, dim in _walk(places[key], entry, key):
            name, rank = names[index], example.tensors[names[index]].dim()
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise UsageError(
                    f"Input {name} has no axis {axis}.",
                    f"It has {rank} axes, counted from 0.",
                    code="bad-dynamic-shapes",
                )
            if not isinstance(dim, Dim) and not torch_compat.dim_hint(dim):
                raise UsageError(
                    f"Axis {axis} of {name} is given as {dim!r}.",
                    'Give a Dim("name", max=...).',
                    code="bad-dynamic-shapes",
                )
            if _bounds(dim)[1] is None and torch_compat.dim_hint(dim) != "AUTO":
                raise _unbounded_error(name, axis)
            dims[name, axis % rank] = dim
    _check_requested(example, dims)
    return dims


def _check_requested(example: Example, dims: Dims) -> None:
    bounds = {place: high for place, dim in dims.items() if (high := _bounds(dim)[1])}
    _check_limits({name: tensor.shape for name, tensor in example.tensors.items()}, bounds)


def _check_limits(shapes: Mapping[str, Sequence[int]], upper_bounds: Mapping[tuple[str, int], int]) -> None:
    for (name, axis), high in upper_bounds.items():
        limits.AXIS.check(f"Axis {axis} of {name}, up to {high:,},", high)
    limits.check_inputs(
        (f"Input {name} at its largest", [upper_bounds.get((name, axis), size) for axis, size in enumerate(shape)])
        for name, shape in shapes.items()
    )


def _walk(place: structure.Structure, entry: Any, name: str) -> Iterator[tuple[int, Any, Any]]:
    if entry is None:
        return
    if not isinstance(entry, Mapping | tuple | list) or "constant" in place:
        raise UsageError(
            f"The dynamic axes of {name} are given as {entry!r}.",
            "Give {axis: Dim} for each tensor.",
            code="bad-dynamic-shapes",
        )
    children = structure.children(place)
    for key, item in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
        if "tensor" in place:
            if not (item is None or isinstance(item, int) or torch_compat.dim_hint(item) == "STATIC"):
                yield place["tensor"], key, item
        elif key in dict(children) or (isinstance(key, int) and key < len(children)):
            yield from _walk(dict(children).get(key) or children[key][1], item, f"{name}.{key}")
        else:
            raise UsageError(
                f"A dynamic axis is asked for on {name}.{key}, which is no input.",
                "Match the example.",
                code="bad-dynamic-shapes",
            )


def _bounds(dim: Any) -> tuple[int, int | None]:
    if hasattr(dim, "root"):
        low, high = _bounds(dim.root)
        return max(1, dim.fn(low)), high and dim.fn(high)
    unbounded = dim.max is None or dim.max >= sys.maxsize - 1
    return max(1, int(dim.min or 1)), None if unbounded else int(dim.max)


def _unbounded_error(name: str, axis: int) -> UsageError:
    return UsageError(
        f"Axis {axis} of {name} is dynamic with no upper bound, and ExecuTorch plans memory for the largest size.",
        f'Give the bound: Dim("name", max=128), or --dynamic {name}:{axis}=1..128.',
        code="bad-dynamic-shapes",
    )


def extend_to_equal_axes(example: Example, dims: Dims) -> Dims:
    """Return ``dims``, extended to the same axis of every other input that has the same size on that axis."""
    more = dict(dims)
    for (source, axis), dim in dims.items():
        for name, tensor in example.tensors.items():
            if axis < tensor.dim() and tensor.shape[axis] == example.tensors[source].shape[axis]:
                more.setdefault((name, axis), dim)
    return more


def resize_for_tracing(example: Example, dims: Dims) -> Example:
    """Resize the example so that each dynamic size is in range and at least 2, as torch treats 1 as a constant."""
    _check_requested(example, dims)  # Axes may have been added to those that were asked for.
    shapes = {name: list(tensor.shape) for name, tensor in example.tensors.items()}
    chosen: dict[Any, int] = {}
    for (name, axis), dim in sorted(dims.items(), key=lambda item: hasattr(item[1], "root")):
        low, high = _bounds(dim)
        if hasattr(dim, "root"):
            shapes[name][axis] = dim.fn(chosen[dim.root]) if dim.root in chosen else shapes[name][axis]
        elif high is not None:
            shapes[name][axis] = min(max(shapes[name][axis], low, 2), high)
            if isinstance(dim, Dim):
                chosen[dim] = shapes[name][axis]
    return example.replaced([resized(tensor, shapes[name]) for name, tensor in example.tensors.items()])


def torch_shapes(example: Example, dims: Dims) -> Any:
    if not dims:
        return None
    shapes = torch.export.ShapesCollection()
    for name, tensor in example.tensors.items():
        shapes[tensor] = {axis: dim for (owner, axis), dim in dims.items() if owner == name}
    return shapes


def without_names(dims: Dims) -> Dims | None:
    """Return ``dims`` as unnamed ranges, or None if none has a name, or if one is derived and so needs its name."""
    if all(map(torch_compat.dim_hint, dims.values())) or any(hasattr(dim, "root") for dim in dims.values()):
        return None
    ranges = {place: _bounds(dim) for place, dim in dims.items() if not torch_compat.dim_hint(dim)}
    return dims | {place: Dim.DYNAMIC(min=low, max=high) for place, (low, high) in ranges.items()}


def has_distinct_symbols(program: ExportedProgram, example: Example, dims: Dims) -> bool:
    """Tell whether each named axis was traced as a symbol that no axis with another name shares."""
    values = [node.meta["val"] for node in programs.user_inputs(program)]
    shapes = dict(zip(example.tensors, (x.shape for x in values if isinstance(x, torch.Tensor)), strict=True))
    owners: dict[Any, Any] = {}
    for (name, axis), dim in dims.items():
        if not torch_compat.dim_hint(dim):
            size = shapes[name][axis]
            symbol = None if isinstance(size, int) else torch_compat.size_expression(size)
            if symbol is None or not symbol.is_Symbol or owners.setdefault(symbol, dim.__name__) != dim.__name__:
                return False
    return True


def again(inputs: Sequence[TensorSpec]) -> Any:
    """Return the ``dynamic_shapes`` with which to trace a flat program a second time."""
    shapes = tuple(
        {
            index: Dim.DYNAMIC(min=axis.min, max=axis.max)
            for index, axis in enumerate(spec.shape)
            if isinstance(axis, Axis)
        }
        for spec in inputs
    )
    return shapes if any(shapes) else None


def traced_inputs(program: ExportedProgram, names: Sequence[str], dims: Dims) -> tuple[TensorSpec, ...]:
    """Return the specs of the traced inputs. Raise if an axis does not have the range that was asked for."""
    labels: dict[Any, str] = {}
    specs = []
    for name, node in zip(names, programs.user_inputs(program), strict=True):
        value = node.meta["val"]
        shape = tuple(
            _axis(program, size, name, index, dims.get((name, index)), labels) for index, size in enumerate(value.shape)
        )
        specs.append(TensorSpec(name, dtype_name(value.dtype), shape))
    bounds = {
        (spec.name, index): axis.max
        for spec in specs
        for index, axis in enumerate(spec.shape)
        if isinstance(axis, Axis)
    }
    _check_limits({spec.name: spec.largest for spec in specs}, bounds)
    return tuple(specs)


def _axis(program: ExportedProgram, size: Any, name: str, index: int, dim: Any, labels: dict[Any, str]) -> int | Axis:
    low, high = _bounds(dim) if dim is not None else (None, None)
    expression = torch_compat.size_expression(size) if isinstance(size, torch.SymInt) else None
    if expression is None or not expression.free_symbols:
        found: int | Axis = int(size)
        sizes = range(int(size), int(size) + 1)
    else:
        symbol, *others = expression.free_symbols
        offset, factor = expression.as_independent(symbol, as_Add=True)
        step = factor / symbol
        if others or not step.is_Integer or step < 1:
            raise ExportError(
                f"Axis {index} of {name} is not independent: the model makes it {expression}.",
                "Make it static, or a multiple of one other axis plus a constant.",
                code="bad-dynamic-shapes",
            )
        allowed = program.range_constraints[symbol]
        if allowed.upper >= sys.maxsize - 1:
            raise _unbounded_error(name, index)
        # A traced range starts at 2 even where 1 was asked for. Verification tries the lower bound.
        start = 1 if allowed.lower <= 2 and low is not None else max(1, int(allowed.lower))
        sizes = range(int(start * step + offset), int(allowed.upper * step + offset) + 1, int(step))
        sizes = sizes[max(0, -((sizes.start - (low or 1)) // sizes.step)) :]
        label = getattr(getattr(dim, "root", dim), "__name__", f"{name}:{index}")
        found = Axis(labels.setdefault(symbol, label), sizes[0], sizes[-1], sizes.step)
    if (
        low
        and high
        and torch_compat.dim_hint(dim) != "AUTO"
        and (sizes[0] - low >= sizes.step or high - sizes[-1] >= sizes.step)
    ):
        raise ExportError(
            f"Axis {index} of {name} was asked to be {low}..{high}, but the model's code allows only {found}.",
            "Narrow the range, or remove the branch or fixed size in the model that depends on it.",
            code="bad-dynamic-shapes",
        )
    return found
