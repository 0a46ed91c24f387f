"""Calls that are made up from a program's signatures, and from the ranges of values that its manifest has.

Manifests store the answers to some of these calls, so the values must be the same in every release. NumPy promises
that of ``RandomState``.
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

# By method and by input: ``min`` and ``max``, and either ``is_index`` or the ``mean`` and the ``deviation``.
Range = Mapping[str, Any]
Ranges = Mapping[str, Mapping[str, Range]]

# Places in the range of each dynamic axis: a few steps up, and its two ends.
SMALL, SMALLEST, LARGEST = 7, 0, -1
USUAL_PLACES = (SMALL, SMALLEST)

_GUESSED_VOCABULARIES = (30000, 1000, 50, 10)
_STRETCHES = 4


def calls(
    signatures: Mapping[str, Signature],
    manifest: Mapping[str, Any] | None = None,
    places: Sequence[int] = USUAL_PLACES,
    ranges: Ranges | None = None,
    is_normal: bool = False,
) -> list[BoundCall]:
    """For each method, a call at each of ``places``.

    An input with no range has floats from 0 to 1, or of a normal distribution if ``is_normal``; the whole range of its
    scale; or integers that are 0 or 1. With ``ranges``, every other call has a pattern.
    """
    found, constants = [], (manifest or {}).get("constant_methods") or {}
    for name, signature in signatures.items():
        generates = name == (manifest or {}).get("logits_method") and "get_max_context_len" in constants
        own = {} if generates else (ranges or {}).get(name, {})
        position, taken = 0, dict.fromkeys(own, 0)
        for number, place in enumerate(places):
            random, inputs = np.random.RandomState(number), []
            for spec in signature.inputs:
                shape, known = _shape(spec, place), own.get(spec.name)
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
    """The ranges to try, the widest first. A program may refuse integers that are each in range, but not together."""
    of_types = {
        name: {spec.name: _of_type(spec) for spec in signature.inputs if _is_narrow(spec)}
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
    """How many calls at the largest size it takes to use every index once."""
    counts = (
        math.ceil((own["max"] + 1) / max(math.prod(spec.largest), 1))
        for name, signature in signatures.items()
        for spec in signature.inputs
        if (own := (ranges or {}).get(name, {}).get(spec.name)) and own.get("is_index")
    )
    return max(counts, default=0)


def _with_vocabularies(signatures: Mapping[str, Signature], known: Ranges) -> Iterator[Ranges]:
    """For a program that states none: a method's first input may be tokens, if it is several wide integers."""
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
    """Such integers are mostly pixels or sound, and wider ones mostly indices."""
    return spec.dtype in ("uint8", "int8", "int16")


def _of_type(spec: TensorSpec) -> Range:
    return {"min": int(np.iinfo(spec.dtype).min), "max": int(np.iinfo(spec.dtype).max)}


def _shape(spec: TensorSpec, place: int) -> list[int]:
    shape = [
        axis.sizes[min(place, len(axis.sizes) - 1)] if isinstance(axis, Axis) else axis or 0 for axis in spec.shape
    ]
    limits.check_input(f"Input {spec.name}", shape)
    return shape


def _indices(spec: TensorSpec, shape: Sequence[int], known: Range, start: int) -> torch.Tensor:
    """Steps of the golden ratio from the last index: any few are far apart, and none comes twice before all have."""
    size = min(int(known["max"]), torch.iinfo(getattr(torch, spec.dtype)).max, 2**31) + 1
    step = next(step for step in range(round(size * 0.618), 2 * size) if math.gcd(step, size) == 1)
    places = torch.arange(start, start + math.prod(shape)) % size
    return ((places * step - 1) % size).reshape(shape).to(getattr(torch, spec.dtype))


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
        _spread(shape, known, random)
        if known
        else (random.standard_normal if is_normal else random.random_sample)(shape)
    )
    is_mask = not (known or dtype.is_floating_point or dtype.is_complex)
    values = torch.as_tensor(_in_a_pattern(np.asarray(drawn), random) if has_pattern and not is_mask else drawn)
    if is_mask:  # 0 and 1 are valid as indices too. The first is 1, so that no mask is empty.
        values[(..., slice(1)) if shape else ()] = 1
        return (values > 0.5).to(dtype)
    if known:
        values = known["min"] + values.double() * (known["max"] - known["min"])
        return (values if dtype.is_floating_point else values.round()).to(dtype)
    if held := spec.encoding:
        return held.decode((held.min + values * (held.max - held.min)).round())
    return values.to(dtype)


def _spread(shape: Sequence[int], known: Range, random: np.random.RandomState) -> Any:
    """From 0 to 1 with both ends, and as dense as the samples were: even noise would saturate a quantized program."""
    width = known["max"] - known["min"]
    if known.get("mean") is None or not known.get("deviation"):
        values = np.asarray(random.random_sample(shape))
    else:
        mean = min(max((known["mean"] - known["min"]) / width, 1e-3), 1 - 1e-3)
        weight = min(max(mean * (1 - mean) / (known["deviation"] / width) ** 2 - 1, 0.01), 1e6)
        values = np.asarray(random.beta(mean * weight, (1 - mean) * weight, shape))
    if values.size >= 4 * _STRETCHES:
        values.flat[[values.argmin(), values.argmax()]] = 0, 1
    return values


def _in_a_pattern(values: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """The same values, sorted so that channels and regions differ. Once averaged, those of plain noise are alike."""
    heights = np.asarray(random.standard_normal(values.shape))
    for axis, size in enumerate(values.shape):
        count = min(size, _STRETCHES)
        levels = random.permutation(np.linspace(-1, 1, count))[np.arange(size) * count // max(size, 1)]
        heights = heights + levels.reshape(-1, *[1] * (values.ndim - axis - 1))
    ordered = np.empty(values.size)
    ordered[heights.argsort(None, kind="stable")] = np.sort(values, None)
    return ordered.reshape(values.shape)
