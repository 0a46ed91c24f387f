"""Convert a float16 or bfloat16 model to a float32 graph whose inputs and outputs keep their types.

Every recipe starts from float32. ExecuTorch's 16-bit kernels also accumulate in 16 bits, which ruins norms and sums.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.builder import EXACT, Builder, mark
from etx.graph.constants import Constants
from etx.graph.nodes import arguments, is_float, is_tensor, op_name, reached, set_argument, short_name
from etx.graph.writes import aliased
from etx.job.method import Method
from etx.spec.context import Context
from etx_builtins.control_flow.outline import body_of

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_COUNTING = ("arange", "linspace")


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _HALVES


def _widen_value(value: Any) -> Any:
    return torch_compat.map_tensors(lambda x: x.float() if _is_half(x) else x, value)


def to_float32(method: Method, context: Context) -> Method | None:
    """Convert a traced method to float32 and return it, or return None if it has no 16-bit floats."""
    if not widen(method.program):
        return None
    context.note("The model has 16-bit floats. The recipe starts from a float32 copy, and its edges keep their types.")
    return dataclasses.replace(method, was_half=True)


def widen(program: ExportedProgram) -> bool:
    """Convert the program in place if it has a 16-bit input or weight, or ran under autocast. Tell whether it did.

    A float32 model's own casts to 16 bits are kept.
    """
    graph = program.graph
    parts = [part for part in program.graph_module.modules() if isinstance(part, GraphModule)]
    regions = [
        node for part in parts for node in part.graph.find_nodes(op="call_function", target=torch_compat.AUTOCAST)
    ]
    given = graph.find_nodes(op="placeholder")
    given += [node for region in regions if region.args[2] for node in body_of(region, 4).graph.nodes]
    if not any(_is_half(node.meta.get("val")) and node.users for node in given):
        return False
    for region in regions:
        region.update_arg(2, False)
    inputs = [node for node in programs.user_inputs(program) if _is_half(node.meta["val"])]
    types = {node: node.meta["val"].dtype for node in programs.user_outputs(program) if _is_half(node.meta["val"])}
    nodes = [node for part in parts for node in part.graph.nodes if node not in inputs]
    bit_casts = {node: node.args[0].meta["val"].dtype for node in nodes if node.target is aten.view.dtype}
    rounded = {node: node.meta["val"].dtype for node in _phases(program)}
    for node in nodes:
        _make_defaults_explicit(node)
    with torch_compat.fake_mode(graph):
        for node in (node for node in nodes if node not in bit_casts):
            node.args, node.kwargs = torch_compat.map_instances(
                torch.dtype, lambda dtype: torch.float32 if dtype in _HALVES else dtype, (node.args, dict(node.kwargs))
            )
            if "val" in node.meta:
                node.meta["val"] = _widen_value(node.meta["val"])
    for store in (program.state_dict, program.constants):
        for name, value in store.items():
            if _is_half(value):
                is_parameter = isinstance(value, torch.nn.Parameter)
                store[name] = torch.nn.Parameter(value.detach().float()) if is_parameter else value.float()
    start = graph.find_nodes(op="placeholder")[-1].next
    for node in (*inputs, *bit_casts):
        if _is_half(node.meta["val"]):
            wide = _cast(start if node in inputs else node.next, node, torch.float32)
            node.replace_all_uses_with(wide, lambda user, wide=wide: user is not wide and user.op != "output")  # type: ignore[misc]
        if bit_casts.get(node) in _HALVES:
            node.update_arg(0, _cast(node, node.args[0], bit_casts[node]))
    output: Any = graph.output_node()
    first = len(output.args[0]) - len(programs.user_outputs(program))
    results = [_cast(output, node, types[node]) if node in types else node for node in output.args[0][first:]]
    output.args = ((*output.args[0][:first], *results),)
    for node, dtype in rounded.items():
        _round_as_before(node, dtype, program)
    for part in parts:
        part.recompile()
    programs.repair(program)
    return True


def _phases(program: ExportedProgram) -> list[Node]:
    """Return the 16-bit arithmetic on positions that leads to a sine. Its rounding moves a phase by whole radians."""
    nodes = list(program.graph.nodes)
    floats = [node for node in programs.user_inputs(program) if is_float(node)]
    data = reached(floats, lambda node: filter(is_tensor, node.users))
    waves = [node for node in nodes if short_name(node) in ("sin", "cos", "polar")]
    found = reached(waves, lambda node: (source for source in node.all_input_nodes if is_float(source)))
    counts = [node for node in nodes if short_name(node) in _COUNTING and _is_half(node.meta["val"])]
    found |= set(counts)
    return [node for node in nodes if node in found and node not in data and _is_rounded(node)]


def _is_rounded(node: Node) -> bool:
    return node.op == "call_function" and _is_half(node.meta["val"]) and (not aliased(node) or short_name(node) == "to")


def _round_as_before(node: Node, dtype: torch.dtype, program: ExportedProgram) -> None:
    users, after, narrow = list(node.users), node.next, None
    if short_name(node) in _COUNTING and not node.all_input_nodes:  # PyTorch's kernel rounds twice.
        values = node.target(*node.args, **{**node.kwargs, "dtype": dtype})  # type: ignore[operator]
        narrow = Constants(program).add(node.name, values, is_weight=False)
    wide = _cast(after, narrow or _cast(after, node, dtype), torch.float32)
    for user in users:
        user.replace_input_with(node, wide)


def _cast(before: Node, node: Any, dtype: torch.dtype) -> Node:
    mark(cast := Builder(before)(aten.to.dtype, node, dtype), EXACT)
    return cast


def _make_defaults_explicit(node: Node) -> None:
    """Write out the default arguments that depend on the dtype, before the dtype changes."""
    if is_tensor(node) and _is_half(node.meta["val"]) and op_name(node).startswith("aten.nan_to_num"):
        limits = torch.finfo(node.meta["val"].dtype)
        for name, value in (("posinf", limits.max), ("neginf", limits.min)):
            if arguments(node)[name] is None:
                set_argument(node, name, value)
