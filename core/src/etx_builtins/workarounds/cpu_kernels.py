"""Work around ExecuTorch's faults in what no backend took. This comes last, so that no pass can undo it."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from etx._compat import executorch_compat, torch_compat
from etx.graph import programs
from etx.graph.builder import Builder
from etx.graph.nodes import arguments, calls, op_name, shape
from etx.registry import versions
from etx_builtins.workarounds import arithmetic

# The runtime may give these the memory of their argument, or drop them.
_MAY_SHARE = (
    *("aten.view_copy.", "aten.alias", "aten.slice_copy.", "aten.select_copy.", "aten.squeeze_copy."),
    *("aten.unsqueeze_copy.", "aten.expand_copy.", "aten.clone.", "aten._to_copy.", "dim_order_ops."),
)


def mend(program: ExportedProgram) -> None:
    for step in (arithmetic.make_exact, cut_by_slices, shape_empty_joins, copy_old_state, centre_norms):
        step(program)


def owner_of(node: Any) -> Any:
    """The node in whose memory the result of this one may lie."""
    while isinstance(node, Node) and node.op == "call_function" and op_name(node).startswith(_MAY_SHARE):
        node = node.args[0]
    return node


def copy_old_state(program: ExportedProgram) -> None:
    """Buffers are written back one after another, so a value that lies in one of them may be gone when it is read."""
    signature, output = program.graph_signature, program.graph.output_node()
    written = set(signature.buffers_to_mutate.values())
    results: Any = output.args[0]
    copies = list(results)
    for index, (node, spec) in enumerate(zip(results, signature.output_specs, strict=True)):
        buffer = signature.inputs_to_buffers.get(getattr(owner_of(node), "name", ""))
        if buffer in written and not (spec.kind == OutputKind.BUFFER_MUTATION and spec.target == buffer):
            copies[index] = Builder(output)(executorch_compat.edge_operator("aten", "copy"), node, node)
    if copies != list(results):
        output.args = (tuple(copies),)
        programs.repair(program)


def cut_by_slices(program: ExportedProgram) -> None:
    """The kernel of ``constant_pad_nd`` refuses the negative amounts by which PyTorch's cuts."""
    for node in [node for node in calls(program.graph_module) if op_name(node) == "aten.constant_pad_nd.default"]:
        x, pads = list[Any](node.args[:2])
        cuts = [-size if isinstance(size, int) and size < 0 else 0 for size in pads]
        if any(cuts):
            add = Builder(node)
            # After the padding, since a cut may reach into that of the other side.
            result = add(
                node.target, x, [0 if cut else size for size, cut in zip(pads, cuts, strict=True)], *node.args[2:]
            )
            for axis, (start, end) in enumerate(zip(cuts[::2], cuts[1::2], strict=True), 1):
                if start or end:
                    result = add(
                        executorch_compat.edge_operator("aten", "slice_copy", "Tensor"),
                        result,
                        -axis,
                        start,
                        -end or None,
                    )
            node.replace_all_uses_with(result)
            node.graph.erase_node(node)
            programs.repair(program)


def shape_empty_joins(program: ExportedProgram) -> None:
    """The kernel of ``cat`` counts no empty tensor, so it makes of two with no rows one with no columns either."""
    for node in [node for node in calls(program.graph_module) if op_name(node) == "aten.cat.default"]:
        sizes, given = shape(node), arguments(node)
        axis = given["dim"] % len(sizes)
        others = [size for index, size in enumerate(sizes) if index != axis]
        if any(torch_compat.depends_on_values(size) and not torch_compat.size_range(size)[0] for size in others):
            add, parts = Builder(node), given["tensors"]
            wanted = [add.size(parts[0], index) for index in range(len(sizes))]
            lengths = [add.size(part, axis) for part in parts]
            wanted[axis] = sizes[axis] if isinstance(sizes[axis], int) else _total(add, lengths)
            joined = add(node.target, parts, axis)
            node.replace_all_uses_with(add(executorch_compat.edge_operator("aten", "view_copy"), joined, wanted))
            node.graph.erase_node(node)
            programs.repair(program)


def _total(add: Builder, sizes: list[Any]) -> Any:
    return functools.reduce(functools.partial(add, operator.add), sizes)


def centre_norms(program: ExportedProgram) -> None:
    """The kernels of the norms take the variance as E[x²] - E[x]², which is lost where the mean is far from 0."""
    norms = [node for node in calls(program.graph_module) if _reduced_axes(node) is not None and _ignores_mean(node)]
    for node in norms:
        x: Any = node.args[0]
        add, given, view = Builder(node), arguments(node), executorch_compat.edge_operator("aten", "view_copy")
        rows = add(view, x, [given["N"], given["group"], -1]) if "group" in given else x
        mean = add(executorch_compat.edge_operator("aten", "mean", "dim"), rows, _reduced_axes(node), True)
        centred = add(executorch_compat.edge_operator("aten", "sub", "Tensor"), rows, mean)
        if rows is not x:
            centred = add(view, centred, [add.size(x, axis) for axis in range(len(shape(x)))])
        node.update_arg(0, centred)
    for module in {node.graph.owning_module for node in norms}:
        module.recompile()  # type: ignore[union-attr]


def _reduced_axes(node: Node) -> list[int] | None:
    name = op_name(node)
    if name == "aten.native_group_norm.default":
        return [-1]
    if not _has_old_norms():
        return None
    if name == "aten.native_layer_norm.default":
        return list(range(-len(arguments(node)["normalized_shape"]), 0))
    if name == "aten._native_batch_norm_legit.no_stats":
        return [axis for axis in range(len(shape(node.all_input_nodes[0]))) if axis != 1]
    return None


@functools.cache
def _has_old_norms() -> bool:
    """ExecuTorch 1.6 has mended all but group norm, and a program needs a runtime as new as its exporter."""
    return (versions.installed("executorch") or "").startswith("1.5.")


def _ignores_mean(node: Node) -> bool:
    """A norm's second result is the mean, which would now be 0."""
    is_unread = all(user.target is operator.getitem and (user.args[1] != 1 or not user.users) for user in node.users)
    return is_unread and node.all_input_nodes[0].meta["val"].dtype == torch.float32
