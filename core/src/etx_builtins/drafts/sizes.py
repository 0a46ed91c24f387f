"""Estimate how many bytes a graph's weights need, before it is lowered."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import module_globs
from etx.graph.constants import Constants, is_weight
from etx.graph.control_flow import with_bodies
from etx.graph.nodes import arguments, op_name, short_name


def bits_of(conversion: Node) -> int:
    """Return the number of bits of the integers that a quantize or dequantize node uses."""
    given = arguments(conversion)
    lowest, highest = given.get("quant_min"), given.get("quant_max")
    return 8 if lowest is None or highest is None else math.ceil(math.log2(highest - lowest + 1))


def weight_bytes(programs: Iterable[ExportedProgram]) -> int:
    """Return the bytes of all weights with two or more dimensions, without their scales.

    A weight that can be stored once, such as an embedding that is tied to a linear layer, is counted once.
    """
    layers: dict[tuple[str, int], int] = {}
    tables: set[tuple[int, int]] = set()
    for program in (part for whole in programs for part in with_bodies(whole)):
        for node, value in Constants(program).items():
            reader = next(iter(node.users), None)
            if reader is None or value.dim() < 2 or not is_weight(node):
                continue
            if "quantize" in op_name(reader) and reader.args[0] is not node:
                continue
            size = value.numel() * bits_of(reader) // 8 if "quantize" in op_name(reader) else value.nbytes
            while "quantize" in op_name(reader) and reader.users:
                reader = next(iter(reader.users))
            if short_name(reader) == "embedding":
                tables.add((len(value), size))
            else:
                layers[module_globs.module_name(reader), len(value)] = size
    tied = {(rows, size) for (_, rows), size in layers.items()}
    return sum(layers.values()) + sum(size for _, size in tables - tied)
