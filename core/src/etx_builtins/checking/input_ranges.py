"""Measure the range of each input's values, so that inputs can be made up for a program without its model."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from etx.data.samples import Sample
from etx.graph import programs
from etx.graph.nodes import arguments, op_name, shape, short_name
from etx.job.method import Calibration, Method
from etx.job.request import Request
from etx.job.selection import VERIFIED_SAMPLES, Selection
from etx.spec.context import Context
from etx.verification.error_stats import HUGE
from etx_builtins.checking.made_up import Ranges

# For each method and each input that indexes a table, the number of rows of that table.
Vocabularies = Mapping[str, Mapping[str, int]]

# The results of these operators hold only values of their inputs.
_REARRANGING_OPERATORS = {
    "to",
    "_to_copy",
    "type_as",
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "expand",
    "repeat",
    "cat",
}
_REARRANGING_OPERATORS |= {
    "slice",
    "select",
    "narrow",
    "permute",
    "transpose",
    "t",
    "flip",
    "roll",
    "contiguous",
    "clone",
    "alias",
}
_REARRANGING_OPERATORS |= {"detach", "pad", "stack", "split", "chunk", "unbind", "getitem"}


def vocabularies(methods: Sequence[Method]) -> Vocabularies:
    """Return the size of the table that each integer input indexes. The methods must not have been lowered yet."""
    found: dict[str, dict[str, int]] = {}
    for method in methods:
        pairs = zip(method.signature.inputs, programs.user_inputs(method.first_graph), strict=True)
        sizes = {spec.name: _table_sizes(node) for spec, node in pairs if "int" in spec.dtype}
        found[method.name] = {name: min(own) for name, own in sizes.items() if own}
    return found


def _table_sizes(indices: Node) -> list[int]:
    """Return the sizes of all tables that ``indices`` indexes, directly or after being rearranged."""
    sizes = []
    for user in indices.users:
        name = short_name(user)
        if name in _REARRANGING_OPERATORS:
            sizes += _table_sizes(user)
        elif name == "index" or "embedding" in op_name(user):
            given = arguments(user).get("indices")
            if (given[0] if isinstance(given, list | tuple) else given) is indices:
                sizes.append(shape(user.all_input_nodes[0])[0])
        elif name == "index_select" and arguments(user)["index"] is indices:
            sizes.append(shape(user.all_input_nodes[0])[arguments(user)["dim"]])
        elif name == "one_hot":
            sizes.append(shape(user)[-1])
    return [size for size in sizes if isinstance(size, int) and size > 1]


def measure(methods: Sequence[Method], tables: Vocabularies, request: Request) -> Ranges:
    """Return the manifest's ``input_ranges``. An input about which nothing is known has no entry."""
    selection = Selection(request, Context())
    return {method.name: _method_ranges(method, tables[method.name], selection) for method in methods}


def _method_ranges(method: Method, tables: Mapping[str, int], selection: Selection) -> dict[str, dict[str, Any]]:
    specs = method.signature.inputs
    is_needed = any(spec.name not in tables and spec.dtype != "bool" for spec in specs)
    samples = list(itertools.islice(_samples(method, selection), VERIFIED_SAMPLES)) if is_needed else []
    found = {name: {"min": 0, "max": size - 1, "is_index": True} for name, size in tables.items()}
    for index, spec in enumerate(specs):
        tensors = [sample.tensors[index] for sample in samples] or [method.example[index]]
        if (
            spec.name in found
            or spec.dtype == "bool"
            or tensors[0].is_complex()
            or not (seen := _value_statistics(tensors))
        ):
            continue
        # An example is often made up, so its range is kept only if it shows that the default guess would be wrong.
        is_usual = seen["min"] >= 0 and 0.5 < seen["max"] <= 1 if "float" in spec.dtype else "int8" in spec.dtype
        if samples or not is_usual:
            found[spec.name] = seen
    return found


def _samples(method: Method, selection: Selection) -> Iterable[Sample]:
    """Return the samples that calibration has kept, or else samples that can be read without exhausting them."""
    model, calibration = method.model, method.calibration or Calibration("")
    if method.group.source or calibration.source == "example":
        return ()
    if calibration.first_samples:
        return calibration.first_samples
    for role in ("calibration", "evaluation"):
        if isinstance(getattr(model, role), str | os.PathLike | list | tuple):
            return selection.stream(role, method)
    return selection.stream("built-in", method) if model.builtin_samples else ()


def _value_statistics(tensors: Sequence[torch.Tensor]) -> dict[str, Any] | None:
    """Return the range, mean and standard deviation of the values, or None if they are all equal.

    The figures are rounded to about a thousandth of the range, so that they reveal no exact value of a sample.
    """
    parts = [values for x in tensors if (values := x[x.double().abs() < HUGE]).numel()]
    if not parts:
        return None
    low, high = min(float(x.double().min()) for x in parts), max(float(x.double().max()) for x in parts)
    if low == high:
        return None
    count = sum(x.numel() for x in parts)
    mean = sum(float(x.double().sum()) for x in parts) / count
    deviation = math.sqrt(sum(float((x.double() - mean).square().sum()) for x in parts) / count)
    digits = 3 - math.floor(math.log10(high - low))
    ends = [round(end, digits) if tensors[0].is_floating_point() else int(end) for end in (low, high)]
    return {"min": ends[0], "max": ends[1], "mean": round(mean, digits), "deviation": round(deviation, digits)}
