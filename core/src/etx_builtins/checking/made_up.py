"""Make up calls from a program's signatures, and from the input ranges in its manifest.

Manifests store the outputs for some of these calls, so the values must be the same in every release. NumPy guarantees
that for ``RandomState``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from etx import limits
from etx.data.sequences import BoundCall
from etx.program.signature import Axis, Signature, TensorSpec

# A range has ``min`` and ``max``, and either ``is_index`` or ``mean`` and ``deviation``. ``Ranges`` holds one for each
# method and input.
Range = Mapping[str, Any]
Ranges = Mapping[str, Mapping[str, Range]]

# Indices into the list of a dynamic dimension's sizes: a few steps from the start, the first, and the last.
SMALL, SMALLEST, LARGEST = 7, 0, -1
DEFAULT_SIZE_INDICES = (SMALL, SMALLEST)

_GUESSED_VOCABULARIES = (30000, 1000, 50, 10)
_REGIONS = 4


def calls(
    signatures: Mapping[str, Signature],
    manifest: Mapping[str, Any] | None = None,
    size_indices: Sequence[int] = DEFAULT_SIZE_INDICES,
    ranges: Ranges | None = None,
    is_normal: bool = False,
) -> list[BoundCall]:
    """Return, for each method, one call for each of ``size_indices``, which pick the sizes of dynamic dimensions.

    A float input without a range gets values from 0 to 1, or normally distributed values if ``is_normal`` is set. A
    quantized input without a range covers its whole encoding, and any other integer input gets 0 or 1. If ``ranges`` is
    given, the values of every other call are arranged in a pattern.
    """
    found, constants = [], (manifest or {}).get("constant_methods") or {}
    for name, signature in signatures.items():
        generates = name == (manifest or {}).get("logits_method") and "get_max_context_len" in constants
        own = {} if generates else (ranges or {}).get(name, {})
        position, taken = 0, dict.fromkeys(own, 0)
        for number, size_index in enumerate(size_indices):
            random, inputs = np.random.RandomState(number), []
            for spec in signature.inputs:
                shape, known = _shape(spec, size_index), own.get(spec.name)
                if known and known.get("is_index") and "int" in spec.dtype:
                    inputs.append(_indices(spec, shape, known, taken[spec.name]))
                    taken[spec.name] += math.prod(shape)
                else:
                    has_pattern = ranges is not None and number % 2 == 0
                    inputs.append(_noise(spec, shape, known, random, has_pattern, is_normal))
            if generates and len(inputs) > 1 and inputs[0].dim() and inputs[-1].shape == (1,):
                tokens, length = inputs[0], inputs[0].shape[-1]
                position = position if position + length <= constants["get_max_context_len"] else 0
                tokens.copy_(torch.from_numpy(random.randint(0, constants.get("get_vocab_size", 2), tokens.shape)))
                inputs[-1].fill_(position)
                position += length
            found.append(BoundCall(f"made-up call {number + 1} of {name}", name, inputs))
    return found


def choices(signatures: Mapping[str, Signature], stated: Ranges | None, may_guess: bool = True) -> list[Ranges | None]:
    """Return the ranges to try, widest first. A program may refuse integers that are valid alone, but not together."""
    of_types = {
        name: {spec.name: _dtype_range(spec) for spec in signature.inputs if _is_narrow(spec)}
        for name, signature in signatures.items()
    }
    known = {name: {**of_types[name], **(stated or {}).get(name, {})} for name in signatures}

    def without_integers(keeps_indices: bool) -> Ranges:
        def is_kept(spec: TensorSpec, own: Range | None) -> bool:
            return own is not None and ("float" in spec.dtype or (keeps_indices and bool(own.get("is_index"))))

        return {
            name: of_types[name]
            | {s.name: known[name][s.name] for s in item.inputs if is_kept(s, known[name].get(s.name))}
            for name, item in signatures.items()
        }

    guessed = _with_vocabularies(signatures, known) if stated is None and may_guess else ()
    found = [*guessed, known, without_integers(True), without_integers(False), of_types, None]
    return [ranges for number, ranges in enumerate(found) if ranges not in found[:number]]


def calls_for_vocabularies(signatures: Mapping[str, Signature], ranges: Ranges | None) -> int:
    """Return how many calls at the largest size are needed to use every index once."""
    counts = (
        math.ceil((own["max"] + 1) / max(math.prod(spec.largest), 1))
        for name, signature in signatures.items()
        for spec in signature.inputs
        if (own := (ranges or {}).get(name, {}).get(spec.name)) and own.get("is_index")
    )
    return max(counts, default=0)


def _with_vocabularies(signatures: Mapping[str, Signature], known: Ranges) -> Iterator[Ranges]:
    """Yield ranges with guessed vocabulary sizes, for a program whose manifest has no ranges.

    A method's first input is taken for token ids if it holds several int32 or int64 values.
    """
    tokens = {
        name: spec.name
        for name, signature in signatures.items()
        for spec in signature.inputs[:1]
        if spec.dtype in ("int32", "int64") and math.prod(spec.largest) > 1
    }
    for size in _GUESSED_VOCABULARIES:
        guess = {"min": 0, "max": size - 1, "is_index": True}
        yield {name: {**own, tokens[name]: guess} if name in tokens else own for name, own in known.items()}


def _is_narrow(spec: TensorSpec) -> bool:
    """Tell whether the input holds 8-bit or 16-bit integers.

    Those are mostly pixels or sound, and wider ones indices.
    """
    return spec.dtype in ("uint8", "int8", "int16")


def _dtype_range(spec: TensorSpec) -> Range:
    return {"min": int(np.iinfo(spec.dtype).min), "max": int(np.iinfo(spec.dtype).max)}


def _shape(spec: TensorSpec, size_index: int) -> list[int]:
    shape = [
        axis.sizes[min(size_index, len(axis.sizes) - 1)] if isinstance(axis, Axis) else axis or 0 for axis in spec.shape
    ]
    limits.check_input(f"Input {spec.name}", shape)
    return shape


def _indices(spec: TensorSpec, shape: Sequence[int], known: Range, start: int) -> torch.Tensor:
    """Return indices that start at the last one, and advance in steps of the golden ratio of their range.

    Any few consecutive indices are far apart, and no index repeats before all have occurred.
    """
    size = min(int(known["max"]), torch.iinfo(getattr(torch, spec.dtype)).max, 2**31) + 1
    step = next(step for step in range(round(size * 0.618), 2 * size) if math.gcd(step, size) == 1)
    size_indices = torch.arange(start, start + math.prod(shape)) % size
    return ((size_indices * step - 1) % size).reshape(shape).to(getattr(torch, spec.dtype))


def _noise(
    spec: TensorSpec,
    shape: Sequence[int],
    known: Range | None,
    random: np.random.RandomState,
    has_pattern: bool,
    is_normal: bool,
) -> torch.Tensor:
    dtype = getattr(torch, spec.dtype)
    drawn = (
        _draw_like_samples(shape, known, random)
        if known
        else (random.standard_normal if is_normal else random.random_sample)(shape)
    )
    is_mask = not (known or dtype.is_floating_point or dtype.is_complex)
    values = torch.as_tensor(_arrange_in_pattern(np.asarray(drawn), random) if has_pattern and not is_mask else drawn)
    if is_mask:  # 0 and 1 are also valid indices. The first element is 1, so that no mask is empty.
        values[(..., slice(1)) if shape else ()] = 1
        return (values > 0.5).to(dtype)
    if known:
        values = known["min"] + values.double() * (known["max"] - known["min"])
        return (values if dtype.is_floating_point else values.round()).to(dtype)
    if held := spec.encoding:
        return held.decode((held.min + values * (held.max - held.min)).round())
    return values.to(dtype)


def _draw_like_samples(shape: Sequence[int], known: Range, random: np.random.RandomState) -> Any:
    """Draw values from 0 to 1, with the mean and deviation that the samples had within their range.

    Uniform noise would saturate a quantized program. Unless there are only a few values, both 0 and 1 occur.
    """
    width = known["max"] - known["min"]
    if known.get("mean") is None or not known.get("deviation"):
        values = np.asarray(random.random_sample(shape))
    else:
        mean = min(max((known["mean"] - known["min"]) / width, 1e-3), 1 - 1e-3)
        weight = min(max(mean * (1 - mean) / (known["deviation"] / width) ** 2 - 1, 0.01), 1e6)
        values = np.asarray(random.beta(mean * weight, (1 - mean) * weight, shape))
    if values.size >= 4 * _REGIONS:
        values.flat[[values.argmin(), values.argmax()]] = 0, 1
    return values


def _arrange_in_pattern(values: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Return the same values, rearranged so that channels and regions differ.

    In plain noise, all channels and regions look the same once they are averaged.
    """
    heights = np.asarray(random.standard_normal(values.shape))
    for axis, size in enumerate(values.shape):
        count = min(size, _REGIONS)
        levels = random.permutation(np.linspace(-1, 1, count))[np.arange(size) * count // max(size, 1)]
        heights = heights + levels.reshape(-1, *[1] * (values.ndim - axis - 1))
    ordered = np.empty(values.size)
    ordered[heights.argsort(None, kind="stable")] = np.sort(values, None)
    return ordered.reshape(values.shape)
