"""Put CMSIS-NN's kernels in the place of quantized operators."""

from __future__ import annotations

import torch
from executorch.backends.cortex_m.passes.aten_to_cortex_m_pass import AtenToCortexMPass
from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager
from executorch.backends.cortex_m.passes.explicit_layout_pass import ValidateCortexMExplicitLayoutPass
from executorch.backends.cortex_m.passes.quantized_clamp_activation_pass import QuantizedClampActivationPass
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import arguments, is_tensor, make_pass, op_name, shape
from etx_plugin_arm import _compat
from etx_plugin_arm.cortex_m import convolutions, floats, simple_kernels, traced_types
from etx_plugin_arm.passes import clamps

edge = _compat.edge.aten
_CLAMPS = (edge.relu.default, edge.hardtanh.default)


def alone(core: str, program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    """For a program that Cortex-M's own quantizer has marked."""
    program = clamps.keep_needed_clamps_for_cortex_m(program)
    for node in program.graph.find_nodes(op="call_function", target=edge.hardswish.default):
        if not _follows_a_layer(node):
            _compat.mark_as_float(node)
    return _lowered(core, floats.decompose(program, context).program, context)


def _follows_a_layer(hardswish: Node) -> bool:
    """ExecuTorch has kernels for it only where it alone reads a layer, through a clamp and a pair of conversions."""
    source = hardswish
    for _ in range(4):
        if not source.all_input_nodes or len((source := source.all_input_nodes[0]).users) > 1:
            return False
    return source.target in (edge.convolution.default, edge.linear.default) and _compat.is_marked_quantized(source)


def beside_the_npu(core: str, program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    """Ethos-U's quantizer marks much that has no kernel here, so the nodes are chosen anew."""
    for node in program.graph.nodes:
        _compat.mark_as_float(node)
    for node in filter(_has_a_kernel, program.graph.nodes):
        pair = [node, *(user for user in node.users if user.target in _CLAMPS and len(node.users) == 1)]
        if all(_converts(user, "quantize") for user in pair[-1].users):
            for item in pair:
                _compat.mark_as_quantized(item)
    return _lowered(core, clamps.keep_needed_clamps_for_cortex_m(program), context)


def _has_a_kernel(node: Node) -> bool:
    if node.op != "call_function" or not is_tensor(node) or not node.all_input_nodes:
        return False
    given = arguments(node)
    if node.target == edge.convolution.default:
        is_plain = len(shape(node)) == 4 and not given["transposed"]
        return is_plain and _converts(given["input"], "dequantize") and "dequantize" in op_name(given["weight"])
    if node.target in (edge.add.Tensor, edge.sub.Tensor, edge.mul.Tensor):
        operands = [given["self"], given["other"]]
        fits = all(_converts(item, "dequantize") and shape(item) == shape(node) for item in operands)
        return fits and given.get("alpha", 1) == 1 and not any(user.target in _CLAMPS for user in node.users)
    return False


def _converts(node: object, kind: str) -> bool:
    is_conversion = isinstance(node, Node) and op_name(node) == f"quantized_decomposed.{kind}_per_tensor.default"
    return is_conversion and arguments(node)["dtype"] == torch.int8  # type: ignore[arg-type]


def _lowered(core: str, program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    # That pass refuses any convolution in float, which --keep-float may have asked for. The report warns of each.
    steps = [
        item for item in CortexMPassManager.explicit_layout_pass_list if item is not ValidateCortexMExplicitLayoutPass
    ]
    steps.insert(steps.index(_compat.FOLD_CONVERSIONS) + 1, traced_types.CastOperands)
    steps.insert(steps.index(QuantizedClampActivationPass), traced_types.RetypeResults)
    steps.insert(steps.index(AtenToCortexMPass), traced_types.DropCasts)
    target = CortexMTargetConfig.from_target_string(core)
    program = CortexMPassManager(program, steps, target).transform()
    # This is no named pass, so it cannot be skipped: verification would not notice.
    avoid_faults = make_pass(*convolutions.rules(target), *simple_kernels.RULES, functional=False)
    program = avoid_faults(program, context).program
    program.graph_module.recompile()
    return program
