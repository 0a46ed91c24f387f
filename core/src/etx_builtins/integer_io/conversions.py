"""Remove the conversions at a lowered method's inputs and outputs, so that it takes and returns integers."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from etx.errors import ExportError
from etx.graph import module_globs, programs
from etx.graph.nodes import op_name
from etx.program.signature import Encoding, Signature, TensorSpec, dtype_name


def strip(program: ExportedProgram, signature: Signature) -> Signature:
    """Remove the conversions from ``program`` in place, and return its signature with each tensor's encoding."""
    inputs, outputs = list(signature.inputs), list(signature.outputs)
    for index, node in enumerate(programs.user_inputs(program)):
        if "float" in inputs[index].dtype and (conversions := list(node.users)):
            inputs[index] = _with_encoding(inputs[index], conversions, "quantize")
            node.meta["val"] = conversions[0].meta["val"]
            node.meta.pop("tensor_meta", None)
            for conversion in conversions:
                conversion.replace_all_uses_with(node)
    results = programs.user_outputs(program)
    for index, node in enumerate(results):
        if "float" in outputs[index].dtype:
            outputs[index] = _with_encoding(outputs[index], [node], "dequantize")
    for spec, node in zip(outputs, results, strict=True):
        if spec.encoding:
            program.graph.output_node().replace_input_with(node, node.all_input_nodes[0])
    program.graph.eliminate_dead_code()
    programs.repair(program)
    return dataclasses.replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))


def _with_encoding(spec: TensorSpec, conversions: list[Node], kind: str) -> TensorSpec:
    wanted = f".{kind}_per_tensor.default"  # A backend may have its own kernel for it.
    other = next((node for node in conversions if not op_name(node).endswith(wanted)), None)
    if other is not None or len({node.args[1:] for node in conversions}) > 1:
        cause = "it is quantized in several ways"
        if other is not None and "delegate" in " ".join(map(op_name, [other, *other.all_input_nodes])):
            cause = "the backend converts it inside a partition"
        elif other is not None:
            cause = f"{op_name(other)} in {module_globs.module_name(other)} works on it in float, on the CPU"
        raise ExportError(
            f"{spec.name} cannot be made an integer: {cause}.",
            "Move that out of the model, or drop quantized_io.",
            code="lowering-failed",
        )
    arguments: Any = conversions[0].args
    scale, zero_point, low, high, dtype = arguments[1:6]
    return dataclasses.replace(spec, encoding=Encoding(dtype_name(dtype), scale, zero_point, low, high))
