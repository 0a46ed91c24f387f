"""Arm's partitioners, taught the fused operator and to keep each result's conversion with it."""

from __future__ import annotations

from typing import Any

from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.arm.vgf import VgfPartitioner
from torch.export import ExportedProgram

from etx_plugin_arm import _compat
from etx_plugin_arm.quantization import pointwise

_BASES = {"tosa": TOSAPartitioner, "ethos-u": EthosUPartitioner, "vgf": VgfPartitioner}
_QUANTIZE = _compat.edge.quantized_decomposed.quantize_per_tensor.default


class _KeepsConversions:
    def partition(self, exported_program: ExportedProgram) -> Any:
        """A quantize may be grouped with a later partition. The first then writes integers into a float tensor."""
        result = super().partition(exported_program)  # type: ignore[misc]
        for node in result.tagged_exported_program.graph.find_nodes(op="call_function", target=_QUANTIZE):
            if node.args[0].op == "call_function" and (tag := node.args[0].meta.get("delegation_tag")):
                node.meta["delegation_tag"] = tag
        return result


def create(kind: str, spec: Any) -> Any:
    partitioner = type(_BASES[kind].__name__, (_KeepsConversions, _BASES[kind]), {})(spec)
    partitioner.register_custom_partition_op(pointwise.OPERATOR)
    if kind == "vgf" and not spec.tosa_spec.support_float():  # That operator's shader needs TOSA's float profile.
        _compat.forget_custom_operator(partitioner, _compat.edge.aten.grid_sampler_2d.default)
    return partitioner
