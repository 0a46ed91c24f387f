"""Choose the nodes that OpenVINO takes. The rest run on ExecuTorch's portable kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter, tag_constant_data
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from etx.graph import arguments, is_tensor, op_name, shape
from etx_plugin_openvino import _compat
from etx_plugin_openvino.passes import attention

aten = torch.ops.aten
# OpenVINO has a kernel for each, and would not find it again in the parts.
_WHOLE = [
    *(aten.linear.default, aten.scaled_dot_product_attention.default, aten.pixel_shuffle.default),
    *(aten.hardswish.default, aten.hardsigmoid.default, aten.silu.default),
    *(aten.upsample_bilinear2d.vec, aten.upsample_nearest2d.vec),
]
_OPERATORS = {
    *_compat.OPERATORS,
    *map(str, _WHOLE),
    *("dim_order_ops._clone_dim_order.default", "dim_order_ops._to_dim_order_copy.default"),
}
# Operators with the arguments that OpenVINO refuses, or computes otherwise than PyTorch.
_DIFFERS: dict[str, Callable[[Node, dict[str, Any]], object]] = {
    **dict.fromkeys(["remainder", "fmod"], lambda node, given: True),
    **dict.fromkeys(["avg_pool2d", "avg_pool3d"], lambda node, given: given["ceil_mode"] or given["divisor_override"]),
    "upsample_bilinear2d": lambda node, given: 1 in shape(node)[2:],
    "scaled_dot_product_attention": lambda node, given: len(shape(node)) < 3 or not attention.is_prepared(node),
}
_TYPES = (torch.float32, torch.bool, torch.uint8, torch.int8, torch.int32)
_INTEGERS = (torch.uint8, torch.int8, torch.int32)
# What OpenVINO may do with integers. It would sum, divide and compare them in float32, and saturate where they wrap.
_MOVES = {
    *("view_copy", "permute_copy", "expand_copy", "squeeze_copy", "unsqueeze_copy", "alias_copy", "clone", "cat"),
    *("slice_copy", "select_copy", "split_with_sizes_copy", "repeat", "flip", "full_like"),
    *("embedding", "index", "index_select", "gather", "_to_copy", "_to_dim_order_copy", "_clone_dim_order"),
    *("dequantize_per_tensor", "dequantize_per_channel"),
}


def refusal(node: Node, constants: Collection[str]) -> str | None:
    """Why not, as users will read it in the manifest."""
    if node.target is operator.getitem:
        return refusal(node.all_input_nodes[0], constants)
    if op_name(node) not in _OPERATORS:
        return "OpenVINO has no such operator"
    if not all(
        is_tensor(item) or isinstance(item.meta.get("val"), tuple | list) for item in (node, *node.all_input_nodes)
    ):
        return "it reads a number that is known only as the program runs"
    inputs = [source.meta["val"] for source in node.all_input_nodes if is_tensor(source)]
    results = node.meta["val"] if isinstance(node.meta["val"], tuple | list) else [node.meta["val"]]
    if any(value.dtype not in _TYPES for value in (*inputs, results[0])):
        return "OpenVINO would compute its type in 32 bits"
    if not all(isinstance(size, int) and size for value in (*inputs, *results) for size in value.shape):
        return "a tensor is empty, or its size is known only as the program runs"
    name = op_name(node).split(".")[1]
    if name not in _MOVES and any(value.dtype in _INTEGERS for value in inputs):
        return "OpenVINO does not compute exactly with integers"
    if (differs := _DIFFERS.get(name)) and differs(node, arguments(node)):
        return "with these arguments, OpenVINO would not give PyTorch's result"
    if "quantize_per" in op_name(node) and not _is_in_a_pair(node):
        return "OpenVINO takes a conversion to integers only together with the one back"
    variables = [source for source in node.all_input_nodes if is_tensor(source) and source.name not in constants]
    if not results[0].dim() or not all(map(shape, variables)):
        return "ExecuTorch's runtime cannot pass OpenVINO a tensor that has no axis"
    return None


def _is_in_a_pair(node: Node) -> bool:
    """Its converter makes the first round without changing the type, and the second do nothing."""
    if ".dequantize" in op_name(node):
        return ".quantize" in op_name(node.all_input_nodes[0]) and _is_in_a_pair(node.all_input_nodes[0])
    return all(".dequantize" in op_name(user) and user.args[1:] == node.args[1:] for user in node.users)


def _constants(program: ExportedProgram) -> set[str]:
    """By name: a partitioner is shown no values."""
    signature = program.graph_signature
    state = {None, *signature.buffers_to_mutate.values()}
    return {spec.arg.name for spec in signature.input_specs if spec.target not in state}


class OpenvinoPartitioner(Partitioner):
    """ExecuTorch's own asks only for an operator's name, and prints those that it refuses."""

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool]]:
        constants = _constants(ep)
        return list(_WHOLE), lambda node: refusal(node, constants) is None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        reporter, constants = WhyNoPartitionReporter(), _constants(exported_program)

        def takes(_submodules: object, node: Node) -> bool:
            if node.op == "call_function" and (reason := refusal(node, constants)):
                reporter.report_reject(node, reason)
                return False
            return node.op == "call_function"

        groups = CapabilityBasedPartitioner(
            exported_program.graph_module, create_op_support(takes), allows_single_node_partition=True
        ).propose_partitions()
        tags = {}
        for group in groups:
            tags[f"partition_{group.id}"] = DelegationSpec(_compat.BACKEND, [])
            for node in group.nodes:
                node.meta["delegation_tag"] = f"partition_{group.id}"
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)
