"""Arm's partitioners, taught the fused operator, what TOSA lacks, and to keep each result's conversion with it."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.vgf import VgfPartitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from etx.graph import is_pointwise, is_tensor, packet_name
from etx_plugin_arm import _compat
from etx_plugin_arm.quantization import pointwise

_BASES = {"tosa": TOSAPartitioner, "ethos-u": EthosUPartitioner, "vgf": VgfPartitioner}
_ARITHMETIC = ("add", "mul", "maximum", "minimum", "amax", "amin", "where", "masked_fill")
_COPIES = ("_to_copy", "_to_dim_order_copy", "clone")
_QUANTIZE = _compat.edge.quantized_decomposed.quantize_per_tensor.default


class _KeepsConversions:
    def partition(self, exported_program: ExportedProgram) -> Any:
        """A quantize may be grouped with a later partition. The first then writes integers into a float tensor."""
        result = super().partition(exported_program)  # type: ignore[misc]
        for node in result.tagged_exported_program.graph.find_nodes(op="call_function", target=_QUANTIZE):
            if node.args[0].op == "call_function" and (tag := node.args[0].meta.get("delegation_tag")):
                node.meta["delegation_tag"] = tag
        return result


class _LeavesWhatTosaLacks:
    def partition(self, exported_program: ExportedProgram) -> Any:
        """Hide each reader of a float or a truth value that ``item()`` gave. Arm's checks take that for a tensor."""
        hidden = {node: node.target for node in exported_program.graph.nodes if _reads_a_number(node)}
        for node in hidden:
            node.target = torch.sym_ite
        try:
            return super().partition(exported_program)  # type: ignore[misc]
        finally:
            for node, target in hidden.items():
                node.target = target

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        """Arm keeps a ``pad`` of integers whole and then refuses it, and the runtime has no kernel for that."""
        operators, keeps = super().ops_to_not_decompose(ep)  # type: ignore[misc]
        return operators, lambda node: keeps(node) and not (is_tensor(node) and node.meta["val"].dtype == torch.int64)


def _reads_a_number(node: Node) -> bool:
    values = (source.meta.get("val") for source in node.all_input_nodes)
    return is_tensor(node) and any(isinstance(value, torch.SymBool | torch.SymFloat) for value in values)


class _NoArithmeticOnTruthValues(OperatorSupportBase):
    """Arm takes these operators whatever their type, and then fails or writes an invalid graph."""

    def is_node_supported(self, submodules: Any, node: Node) -> bool:
        if not is_tensor(node):
            return True
        name, inputs = packet_name(node), [source.meta["val"] for source in node.all_input_nodes if is_tensor(source)]
        if node.meta["val"].dtype == torch.bool:
            mixes_ranks = name.startswith("logical_") and len({x.dim() for x in inputs}) > 1
            return not (name in _ARITHMETIC or mixes_ranks)
        # As in the sine of a mask, the operator would itself convert its only input.
        return not (is_pointwise(node) and {x.dtype for x in inputs} == {torch.bool} and name not in _COPIES)


def create(kind: str, spec: Any) -> Any:
    own = type(_BASES[kind].__name__, (_KeepsConversions, _LeavesWhatTosaLacks, _BASES[kind]), {})
    partitioner = own(spec, [_NoArithmeticOnTruthValues()])
    partitioner.register_custom_partition_op(pointwise.OPERATOR)
    if kind == "vgf" and not spec.tosa_spec.support_float():  # That operator's shader needs TOSA's float profile.
        _compat.forget_custom_operator(partitioner, _compat.edge.aten.grid_sampler_2d.default)
    return partitioner
