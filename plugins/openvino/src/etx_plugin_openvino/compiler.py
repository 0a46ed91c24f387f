"""Compile a partition, and say what the compiled partitions hold and need."""

from __future__ import annotations

import functools
import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

import etx
from etx_plugin_openvino import _compat, description
from etx_plugin_openvino._compat import openvino

_TYPES = {
    **{torch.float32: "f32", torch.bool: "boolean"},
    **{torch.uint8: "u8", torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"},
}


@dataclass
class _Compiled:
    """Over all partitions. ``widened`` counts the weights that came as integers and are stored as floats."""

    requirements: set[str] = field(default_factory=set)
    widened: int = 0


def scope(context: etx.Context) -> AbstractContextManager[None]:
    record = context.state["openvino/compiled"] = _Compiled()
    return _compat.compiling_with(functools.partial(_compile, record))


def figures(context: etx.Context) -> dict[str, Any]:
    record = context.state.get("openvino/compiled", _Compiled())
    if not record.requirements:
        return {}
    needs = dict(item.split("=", 1) for item in min(record.requirements).split(";"))
    context.note(f"It loads only with OpenVINO {needs['ov']}, on a processor of the class {needs['isa']}.")
    return {"openvino": needs["ov"], "instruction_set": needs["isa"], "dequantized_weights": record.widened}


def _compile(record: _Compiled, partition: ExportedProgram) -> bytes:
    model = _compat.converted(partition)
    names = partition.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in partition.graph.find_nodes(op="placeholder") if node.name in names]
    for parameter, value in zip(model.get_parameters(), inputs, strict=True):
        parameter.set_element_type(_type_of(value))
        parameter.set_partial_shape(openvino.PartialShape(list(value.shape)))
    model.validate_nodes_and_infer_types()
    # The runtime gives OpenVINO the memory of each result, which must have the type that PyTorch would give it.
    ends = openvino.preprocess.PrePostProcessor(model)
    for index, node in enumerate(partition.graph.output_node().args[0]):  # type: ignore[arg-type]
        ends.output(index).tensor().set_element_type(_type_of(node.meta["val"]))  # type: ignore[union-attr]
    model = ends.build()
    given = description.integer_weights_of_model(model)

    def finish(xml: bytes) -> bytes:
        network = description.read(xml)
        record.widened += max(given - description.integer_weights(network), 0)
        return _compat.scrambled(description.finished(network))

    settings: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",
        "CACHE_ENCRYPTION_CALLBACKS": [finish, _compat.scrambled],
    }
    # The runtime loads a program with OpenVINO's defaults, and only on a processor of this one's class.
    if openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") != openvino.Type.f32:
        settings |= _compat.NO_GENERATED_KERNELS
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    if any(idle := list(map(_is_an_input, compiled.get_runtime_model().get_results()))):
        for source in (result.input(0) for result in itertools.compress(model.get_results(), idle)):
            value = source.get_source_output()
            is_boolean = value.element_type == openvino.Type.boolean
            copy = openvino.opset13.logical_or if is_boolean else openvino.opset13.maximum
            source.replace_source_output(copy(value, value).output(0))
        compiled = openvino.Core().compile_model(model, "CPU", settings)
    record.requirements.add(compiled.get_property("RUNTIME_REQUIREMENTS"))
    return compiled.export_model().getvalue()


def _is_an_input(result: Any) -> bool:
    """Once simplified. OpenVINO would then never write to the memory that the runtime gives it for that result."""
    return result.input_value(0).get_node().get_type_name() == "Parameter"


def _type_of(value: torch.Tensor) -> Any:
    return getattr(openvino.Type, _TYPES[value.dtype])
