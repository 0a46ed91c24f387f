"""Find the values of a graph that can be larger than the samples show."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph.constants import Constants
from etx.graph.float16.arithmetic import LARGEST
from etx.graph.nodes import arguments, is_float, is_tensor, packet_name, short_name
from etx.graph.programs import user_inputs

# Their results have the same size, whatever that of their input.
NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "softmax"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "index_put", "index_copy"}
_ARITHMETIC = {"add", "sub", "mul", "addcmul", "lerp", "index_add", "scatter_add"}
# A mask of this value hides any score that float16 safely holds, and their sum does not overflow.
# Masked scores are made equal by clamping them at half of it.
FLOAT16_MASK = -16384.0


def state(program: ExportedProgram) -> list[Node]:
    """Return the float buffers that change from call to call."""
    others = {*Constants(program), *user_inputs(program)}
    return [node for node in program.graph.find_nodes(op="placeholder") if node not in others and is_float(node)]


def accumulates(buffer: Node) -> bool:
    """Unlike a cache, which only takes copies, a total may go on growing after the last sample."""
    return any(short_name(user) in _ARITHMETIC for user in buffer.users)


def is_measurement(node: Node) -> bool:
    """Tell whether an input's values enter the arithmetic, as floats and pixels do, and indices do not."""
    value = node.meta["val"]
    if is_float(node) or value.dtype in (torch.uint8, torch.int16):
        return True
    is_cast = any(is_float(user) and packet_name(user) not in _LOOKUPS for user in node.users)
    return is_cast and value.dtype != torch.bool and value.dim() > 1


def unbounded(program: ExportedProgram, sources: Iterable[Node]) -> set[Node]:
    """Return the nodes that grow with one of the ``sources``, because no norm and no boolean lies between."""
    found = set(sources)
    for node in program.graph.nodes:
        if is_tensor(node) and node.meta["val"].dtype == torch.bool:
            continue
        if packet_name(node) not in (*NORMS, "sym_size", "embedding") and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def grows_with_inputs(program: ExportedProgram) -> set[Node]:
    """Return the nodes that a float input or a float buffer of state reaches without passing a norm."""
    return unbounded(program, [*filter(is_float, user_inputs(program)), *state(program)])


def numbers(node: Node, constants: Constants) -> list[float]:
    """Return the floats among the arguments of ``node``, and its own value if it is a constant of one element."""
    if node in constants and constants[node].numel() == 1 and not constants[node].is_complex():
        return [float(constants[node])]
    return [value for value in arguments(node).values() if isinstance(value, float)]


def masks(program: ExportedProgram, constants: Constants) -> tuple[set[Node], set[Node]]:
    """Return the nodes that a huge number goes into, up to the softmax, and then those that ``FLOAT16_MASK`` does."""
    huge, fitting = set[Node](), set[Node]()
    for node in program.graph.nodes:
        if packet_name(node) in ("softmax", "scaled_dot_product_attention"):
            continue
        own, sources = numbers(node, constants), list(filter(is_float, node.all_input_nodes))
        others = [value for value in own if value not in (FLOAT16_MASK, FLOAT16_MASK / 2)]
        is_huge = any(LARGEST / 32 < abs(value) < math.inf for value in others)
        is_raised = packet_name(node) == "clamp" and FLOAT16_MASK in own
        if is_huge or (huge.intersection(sources) and not is_raised):
            huge.add(node)
        is_stored = node in constants and is_float(node) and bool((constants[node] == FLOAT16_MASK).any())
        if is_stored or FLOAT16_MASK in own or fitting.intersection(sources):
            fitting.add(node)
    return huge, fitting
