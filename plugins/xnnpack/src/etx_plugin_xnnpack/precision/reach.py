"""Which values of a graph can grow without a bound that the samples show."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from etx.graph import Constants, is_tensor, packet_name, short_name

# Their results have the same size, whatever that of their input.
_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "softmax"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "index_put", "index_copy"}
_ARITHMETIC = {"add", "sub", "mul", "addcmul", "lerp", "index_add", "scatter_add"}


def is_float(node: Node) -> bool:
    return is_tensor(node) and node.meta["val"].is_floating_point()


def inputs(program: ExportedProgram) -> list[Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def state(program: ExportedProgram) -> list[Node]:
    """The float buffers that change from call to call."""
    others = {*Constants(program), *inputs(program)}
    return [node for node in program.graph.find_nodes(op="placeholder") if node not in others and is_float(node)]


def accumulates(buffer: Node) -> bool:
    """Unlike a cache, which only takes copies, a total may go on growing after the last sample."""
    return any(short_name(user) in _ARITHMETIC for user in buffer.users)


def is_measurement(node: Node) -> bool:
    """Whether an input's values enter the arithmetic, as floats and pixels do, and tokens and positions do not."""
    value = node.meta["val"]
    if is_float(node) or value.dtype in (torch.uint8, torch.int16):
        return True
    is_cast = any(is_float(user) and packet_name(user) not in _LOOKUPS for user in node.users)
    return is_cast and value.dtype != torch.bool and value.dim() > 1


def unbounded(program: ExportedProgram, sources: Iterable[Node]) -> set[Node]:
    """What grows with one of the ``sources``, because no norm lies between."""
    found = set(sources)
    for node in program.graph.nodes:
        if packet_name(node) not in (*_NORMS, "sym_size", "embedding") and found.intersection(node.all_input_nodes):
            found.add(node)
    return found
