"""Calls of a program for which there is no model: from a file of inputs, or made up from its signatures."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from etx import limits
from etx.data import arrays, layout, samples
from etx.data.sequences import BoundCall
from etx.errors import UsageError
from etx.program.signature import Axis, Signature, TensorSpec
from etx.runtime.program import choose_method
from etx.spec.context import Context
from etx.spec.records import Model

# Places in the range of each dynamic axis: a few steps up, and its two ends.
SMALL, SMALLEST, LARGEST = 7, 0, -1


def made_up(
    signatures: Mapping[str, Signature],
    manifest: Mapping[str, Any] | None = None,
    places: tuple[int, ...] = (SMALL, SMALLEST),
    is_wide: bool = False,
) -> list[BoundCall]:
    """For each method, a call at each of ``places``. Manifests store the answers to these, so they never change.

    Floats are from 0 to 1, which few calibrated ranges clip, or fill the range of their scale. ``is_wide`` gives
    them a normal distribution.
    """
    calls, constants = [], (manifest or {}).get("constant_methods") or {}
    for name, signature in signatures.items():
        generates = name == (manifest or {}).get("logits_method") and "get_max_context_len" in constants
        position = 0
        for number, place in enumerate(places):
            # NumPy promises the same values from this generator in every release.
            random = np.random.RandomState(number)
            inputs = [_noise(spec, place, random, is_wide) for spec in signature.inputs]
            if generates and len(inputs) > 1 and inputs[0].dim() and inputs[-1].shape == (1,):
                tokens, length = inputs[0], inputs[0].shape[-1]
                position = position if position + length <= constants["get_max_context_len"] else 0
                tokens.copy_(torch.from_numpy(random.randint(0, constants.get("get_vocab_size", 2), tokens.shape)))
                inputs[-1].fill_(position)
                position += length
            calls.append(BoundCall(f"made-up call {number + 1} of {name}", name, inputs))
    return calls


def _noise(spec: TensorSpec, place: int, random: np.random.RandomState, is_wide: bool) -> torch.Tensor:
    """Integers are 0 or 1, which is valid as an index and as a mask; the first is 1, so that no mask is empty."""
    shape = [
        axis.sizes[min(place, len(axis.sizes) - 1)] if isinstance(axis, Axis) else axis or 0 for axis in spec.shape
    ]
    limits.check_input(f"Input {spec.name}", shape)
    dtype = getattr(torch, spec.dtype)
    values = torch.as_tensor(random.standard_normal(shape) if is_wide else random.random_sample(shape))
    if held := spec.encoding:
        return held.decode((held.min + values * (held.max - held.min)).round())
    if dtype.is_floating_point or dtype.is_complex:
        return values.to(dtype)
    values[(..., slice(1)) if shape else ()] = 1
    return (values > 0.5).to(dtype)


def from_file(
    path: Path, signatures: Mapping[str, Signature], has_names: bool, warn: Callable[[str], None], most: int | None
) -> list[BoundCall]:
    """Of the method whose inputs the file names, and else of the usual one. ``path`` may be a folder of such files."""
    is_single = not path.is_dir() and path.suffix.lower() != ".pt"
    held = set(_arrays(path)) if is_single else set()
    fitting = [name for name, item in signatures.items() if item.inputs and {s.name for s in item.inputs} <= held]
    name = fitting[0] if fitting and "forward" not in fitting else choose_method(signatures, None)
    signature, context = signatures[name], Context()
    source: Any = path if has_names or not is_single else plan(path, signature, has_names, warn).samples()
    samples.check_source("given", source)
    found = list(itertools.islice(samples.stream("given", source, signature, Model(None), context), most))
    for message in context.warnings:
        warn(message)
    return [BoundCall(sample.label, name, sample.tensors) for sample in found]


def plan(path: Path, signature: Signature, has_names: bool, warn: Callable[[str], None]) -> layout.Layout:
    named = _arrays(path)
    if not has_names and not any(spec.name in named for spec in signature.inputs):
        named = dict(enumerate(named.values()))  # The file's order decides.
    return layout.plan(path, named, signature.inputs, warn)


def _arrays(path: Path) -> arrays.Arrays:
    if not path.is_file():
        raise UsageError(f"The file {path} does not exist.", "Check the path.", code="missing-file")
    if path.suffix.lower() not in arrays.SUFFIXES:
        raise UsageError(
            f"{path} is not a file of arrays.", f"Give one of: {', '.join(arrays.SUFFIXES)}.", code="bad-input"
        )
    groups = arrays.open_arrays(path)
    if len(groups) != 1:
        raise UsageError(
            f"{path} holds a list of {len(groups)} samples.",
            "Stack them into one array for each input.",
            code="bad-input",
        )
    return groups[0]
