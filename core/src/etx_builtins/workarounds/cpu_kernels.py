"""Work around ExecuTorch's faults in the operators that no backend took. This runs last, so no pass can undo it."""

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
from etx_builtins.workarounds import arithmetic, kernel_arguments

# The runtime may let the results of these operators share their argument's memory, or may drop them.
_MAY_SHARE = (
    *("aten.view_copy.", "aten.alias", "aten.slice_copy.", "aten.select_copy.", "aten.squeeze_copy."),
    *("aten.unsqueeze_copy.", "aten.expand_copy.", "aten.clone.", "aten._to_copy.", "dim_order_ops."),
)


def mend(program: ExportedProgram) -> None:
    kernel_arguments.adapt(program)
    for step in (arithmetic.make_exact, replace_negative_padding, reshape_empty_cats, copy_old_state, centre_norms):
        step(program)


def owner_of(node: Any) -> Any:
    """Return the node whose memory the result of ``node`` may share."""
    while isinstance(node, Node) and node.op == "call_function" and op_name(node).startswith(_MAY_SHARE):
        node = node.args[0]
    return node


def copy_old_state(program: ExportedProgram) -> None:
    """Copy each output that may share memory with a mutated buffer.

    The runtime writes buffers back one after another, so such a value may be overwritten before it is read.
    """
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


def replace_negative_padding(program: ExportedProgram) -> None:
    """Replace negative padding with slices. PyTorch crops by a negative amount, but the runtime's kernel refuses it."""
    for node in [node for node in calls(program.graph_module) if op_name(node) == "aten.constant_pad_nd.default"]:
        x, pads = list[Any](node.args[:2])
        cuts = [-size if isinstance(size, int) and size < 0 else 0 for size in pads]
        if any(cuts):
            add = Builder(node)
            # The slices come after the padding, since a crop may reach into the padding of the other side.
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


def reshape_empty_cats(program: ExportedProgram) -> None:
    """Restore the shape of a ``cat`` whose operands may be empty.

    The kernel ignores empty tensors, so two tensors without rows yield a tensor that has no columns either.
    """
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
    """Subtract the mean before each affected norm.

    The kernels compute the variance as E[x²] - E[x]², which loses all precision if the mean is far from 0.
    """
    norms = [node for node in calls(program.graph_module) if _reduced_axes(node) is not None and _can_be_centred(node)]
    for node in norms:
        x: Any = node.args[0]
        add, given, view = Builder(node), arguments(node), executorch_compat.edge_operator("aten", "view_copy")
        rows = add(view, x, [given["N"], given["group"], -1]) if "group" in given else x
        mean = add(executorch_compat.edge_operator("aten", "mean", "dim"), rows, _reduced_axes(node), True)
        centred = add(executorch_compat.edge_operator("aten", "sub", "Tensor"), rows, mean)
        if rows is not x:
            centred = add(view, centred, [add.size(x, axis) for axis in range(len(shape(x)))])
        node.update_arg(0, centred)
        for item in (item for item in node.users if item.args[1] == 1 and item.users):
            _put_back(item, mean)
    for module in {node.graph.owning_module for node in norms}:
        module.recompile()  # type: ignore[union-attr]
    programs.name_outputs(program)


def _reduced_axes(node: Node) -> list[int] | None:
    """Return the dimensions that a norm reduces, or None if the node is not a norm with that fault."""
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
    """Tell whether ExecuTorch is older than 1.6, which fixed all norms except group norm.

    The installed version decides, since a program needs a runtime that is as new as its exporter.
    """
    return (versions.installed("executorch") or "").startswith("1.5.")


def _can_be_centred(node: Node) -> bool:
    is_unpacked = all(user.target is operator.getitem for user in node.users)
    return is_unpacked and node.all_input_nodes[0].meta["val"].dtype == torch.float32


def _put_back(remainder: Node, mean: Node) -> None:
    """Add the mean that was taken off to the norm's own second result, which is the mean of what it was given."""
    add, users = Builder(remainder.next), list(remainder.users)
    sizes = [add.size(remainder, axis) for axis in range(len(shape(remainder)))]
    mean = add(executorch_compat.edge_operator("aten", "view_copy"), mean, sizes)
    total = add(executorch_compat.edge_operator("aten", "add", "Tensor"), remainder, mean)
    for user in users:
        user.replace_input_with(remainder, total)
