"""Derive probe inputs from a sample: at other sizes, with other values, and as a sequence of calls."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from etx._compat import torch_compat
from etx.data.samples import Sample
from etx.graph import nan_checks, programs
from etx.graph.nodes import arguments, calls, is_integer, op_name, short_name
from etx.job.method import Method
from etx.program.signature import Axis, noise, packed, resized
from etx.spec.context import Context
from etx.steps.capture import integers
from etx.steps.capture.integers import is_mask
from etx.verification.error_stats import HUGE

# Larger values would overflow 16-bit floats.
_LARGEST_IN_HALF = 16
_SLOW_PRODUCTS = 8e9
_EMULATION_FACTOR = 80
_LONGEST_CHAIN = 15


@dataclass(frozen=True)
class Probe(Sample):
    """A made-up sample. If ``required`` is false, the probe is skipped when the model itself refuses it."""

    required: bool = True
    is_resized: bool = False


def at_other_sizes(method: Method, sample: Sample) -> Iterator[Probe]:
    """Yield the sample resized to the bounds of the dynamic axes, and to sizes that violate a shape guard."""
    axes = {axis.name: axis for spec in method.signature.inputs for axis in spec.shape if isinstance(axis, Axis)}
    if not axes:
        return
    lowest, highest = dict.fromkeys(axes, 0), dict.fromkeys(axes, -1)
    # Each axis also goes to its maximum alone, because two axes that are always equal would hide a mix-up.
    bounds = [lowest, highest, *(lowest | {name: -1} for name in axes if len(axes) > 1)]
    # Tracing takes every size to be more than 1, and records no guard for that.
    bounds += [highest | {name: 0} for name, axis in axes.items() if len(axes) > 2 and axis.min == 1]
    for steps in (*bounds, *method.suspect_sizes):
        yield _resize(method, sample, steps, required=steps in bounds)


def _resize(method: Method, sample: Sample, steps: Mapping[str, int], required: bool) -> Probe:
    tensors, described = [], []
    for spec, tensor in zip(method.signature.inputs, sample.tensors, strict=True):
        shape = [axis.sizes[steps[axis.name]] if isinstance(axis, Axis) else axis or 0 for axis in spec.shape]
        tensors.append(packed(resized(tensor, shape)))
        if any(isinstance(axis, Axis) for axis in spec.shape):
            described.append(f"{spec.name} of shape {shape}")
    return Probe(", ".join(described), tensors, required, is_resized=True)


def with_indices_inside(method: Method, probe: Probe) -> Probe:
    """Return a resized probe with its integers under every dynamic size, since they may index an input that shrank."""
    sides = (
        zip(spec.shape, x.shape, strict=True) for spec, x in zip(method.signature.inputs, probe.tensors, strict=True)
    )
    least = max(min((size for side in sides for axis, size in side if isinstance(axis, Axis)), default=1), 1)
    return replace(probe, tensors=[x % least if x.dtype in (torch.int32, torch.int64) else x for x in probe.tensors])


def is_flat(x: torch.Tensor) -> bool:
    """Tell whether all the elements of ``x`` are equal."""
    return bool((x.flatten() == x.flatten()[:1]).all())


def varied(sample: Sample) -> Sample:
    """Return the sample with noise added to each constant float input, since a constant would hide most faults."""
    flat = [x.is_floating_point() and is_flat(x) for x in sample.tensors]
    tensors = [
        _keep_masks(x, x + noise(x.shape, torch.float64, seed).abs() * _unit(x) / 2) if is_noise else x
        for seed, (x, is_noise) in enumerate(zip(sample.tensors, flat, strict=True))
    ]
    return Sample(sample.label, tensors)


def calls_through_state(method: Method) -> int:
    """Return how many calls a value needs to pass through every buffer in turn and reach an output."""
    return min(len(method.state), _LONGEST_CHAIN) + 1


def later_calls(sample: Sample, count: int) -> list[Probe]:
    """Return ``count`` different inputs within the sample's range, made by rolling and shrinking its values."""
    has_data = not all(map(is_mask, sample.tensors))

    def changed(x: torch.Tensor, number: int) -> torch.Tensor:
        if is_mask(x) and (has_data or not x.is_floating_point()):
            return x
        if x.is_floating_point():
            x = _keep_masks(x, x * (1 - (number * 0.618 % 1) / 2))
        return packed(x.roll(number, -1) if x.dim() else x)

    return [
        Probe(f"later call {number}", [changed(x, number) for x in sample.tensors], required=False)
        for number in range(1, count + 1)
    ]


def largest_factor(method: Method, context: Context, computes_in_half: bool = False) -> float:
    """Return how many times larger than the sample's values a probe's values may be."""
    nodes = calls(method.first_graph.graph_module)
    if any(torch_compat.depends_on_values(node.meta.get("val")) or "while_loop" in op_name(node) for node in nodes):
        return 1  # Larger values could take any amount of memory or time.
    return _LARGEST_IN_HALF if method.is_half or computes_in_half else context.largest_outlier


def is_slow(method: Method) -> bool:
    """Tell whether a call is so slow that probes should be merged. Quantized graphs are much slower in PyTorch."""
    factor = _EMULATION_FACTOR if method.is_emulated else 8 if method.is_quantized else 1
    return programs.products(method.first_graph) * factor > _SLOW_PRODUCTS


def with_other_values(sample: Sample, largest: float, merged: bool = False) -> Iterator[Probe]:
    """Yield probes with values up to ``largest`` times the sample's. Integers take only values that the sample has."""
    large, offset = min(largest, 100), min(largest, 1024)
    floats: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "tiny values": lambda x: x * 1e-4,
        "zeros": torch.zeros_like,
        "a constant": lambda x: torch.full_like(x, _unit(x)),
        "a negative constant": lambda x: torch.full_like(x, -3 * _unit(x)),
    }
    if merged:
        floats = {
            "stretches of tiny values, zeros and constants": functools.partial(_apply_side_by_side, [*floats.values()])
        }
    if largest > 1:
        floats[f"values {large:g} times as large"] = lambda x: x * large
        if not merged:
            floats[f"an offset of {offset:g} times the values"] = lambda x: x + offset * _unit(x)
        floats[f"one value {largest:g} times the rest"] = lambda x: _with_outlier(x, largest * _unit(x))
    if any(x.is_floating_point() for x in sample.tensors):
        for label, change in floats.items():
            tensors = [
                _keep_masks(x, change(_without_masks(x))) if x.is_floating_point() else x for x in sample.tensors
            ]
            yield Probe(label, tensors, required=False)
    numbers = [not (x.is_floating_point() or x.is_complex() or is_mask(x)) for x in sample.tensors]
    ends = {"highest": torch.max} if merged else {"lowest": torch.min, "highest": torch.max}
    for label, pick in ends.items() if any(numbers) else ():
        pairs = zip(sample.tensors, numbers, strict=True)
        tensors = [torch.full_like(x, int(pick(x))) if is_number else x for x, is_number in pairs]
        yield Probe(f"the {label} integer throughout", tensors, required=False)


def with_new_integers(method: Method, sample: Sample, largest: float) -> Iterator[Probe]:
    """Yield probes with negative and large values in the integers used for arithmetic. Indices and masks are kept."""
    inputs = programs.user_inputs(method.first_graph)
    uses = {index: integers.use_of(node) for index, node in enumerate(inputs) if is_integer(node) and largest > 1}
    signed, large = list(sample.tensors), list(sample.tensors)
    for index, use in uses.items():
        x = sample.tensors[index]
        if use.is_computed_with and not use.is_index and not (use.becomes_float and is_mask(x)):
            steps = torch.arange(index, index + x.numel()).reshape(x.shape)
            # No value is 0, which may be a divisor.
            small = (steps * 7 % 23 + 1) * (steps % 3 // 2 * 2 - 1 if x.dtype.is_signed else 1)
            signed[index] = small.to(x.dtype)
            if not use.becomes_float:  # Otherwise the float probes set the limit on size.
                large[index] = (small + torch.iinfo(x.dtype).max // 61 * (steps % 5 - 1 | 1)).to(x.dtype)
    for label, tensors in {"small integers of either sign": signed, "large integers": large}.items():
        if any(map(operator.is_not, tensors, sample.tensors)):
            yield Probe(label, tensors, required=False)


def with_missing_values(method: Method, sample: Sample, infinite: bool) -> Iterator[Probe]:
    """Yield probes with NaN, and with Inf if ``infinite``, in each input that reaches one of the model's checks."""
    chosen = nan_checks.checked_inputs(method.first_graph)
    # By default, nan_to_num turns Inf into the largest float, on which no two kernels compute the same result.
    fills = [arguments(node) for node in method.first_graph.graph.nodes if short_name(node) == "nan_to_num"]
    infinite &= not any(None in (fill["posinf"], fill["neginf"]) for fill in fills)
    values = [math.nan, math.inf, -math.inf] if infinite else [math.nan]
    changes: dict[str, Callable[..., torch.Tensor]] = {
        f"one {value}": functools.partial(_with_outlier, value=value) for value in values
    }
    # Under coarse rounding, a single element would go unnoticed.
    changes["nan at every third place"] = nan_checks.with_gaps
    for label, change in changes.items() if any(chosen) else ():
        pairs = zip(sample.tensors, chosen, strict=True)
        yield Probe(label, [change(x) if is_chosen else x for x, is_chosen in pairs], required=False)


def _keep_masks(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return ``new`` in the dtype of ``old``, keeping the infinite or huge elements of ``old``, as in a mask."""
    largest = torch.finfo(old.dtype).max
    return packed(torch.where(old.abs() < min(HUGE, largest), new.clamp(-largest, largest).to(old.dtype), old))


def _without_masks(x: torch.Tensor) -> torch.Tensor:
    return x.double().where(x.abs() < min(HUGE, torch.finfo(x.dtype).max), 0)


def _unit(x: torch.Tensor) -> float:
    """Return a power of two near the RMS of ``x``. Its sums are exact, so a constant input has one right answer."""
    size = float(_without_masks(x).square().mean().sqrt()) if x.numel() else 0.0
    return 2.0 ** round(math.log2(size)) if size else 1.0


def _apply_side_by_side(changes: Sequence[Callable[[torch.Tensor], torch.Tensor]], x: torch.Tensor) -> torch.Tensor:
    """Apply each change to its own stretch of ``x``, side by side along the longest axis."""
    if not x.dim():
        return changes[0](x)
    axis = max(range(x.dim()), key=x.size)
    return torch.cat([change(x).tensor_split(len(changes), axis)[n] for n, change in enumerate(changes)], axis)


def _with_outlier(x: torch.Tensor, value: float) -> torch.Tensor:
    result = x.clone()
    if x.numel():
        result[tuple(size // 3 for size in x.shape)] = value
    return result
