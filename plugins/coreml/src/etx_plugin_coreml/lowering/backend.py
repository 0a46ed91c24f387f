"""Convert each partition to the payload that ExecuTorch's Core ML delegate loads."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

import etx
from etx.graph import Constants, get_mark, module_name, op_name
from etx_plugin_coreml import _compat, marks
from etx_plugin_coreml._compat import ct
from etx_plugin_coreml.lowering import kernels, nodes, sizes
from etx_plugin_coreml.lowering.neural_engine import Forecast
from etx_plugin_coreml.lowering.translation import Subgraph, TranslationError, translate
from etx_plugin_coreml.options import Options
from etx_plugin_coreml.package import Package

_FORECAST, _STATES = "coreml/forecast", "coreml/states"
# MIL has these only as formulas, in which adding 1 takes the digits of a small value.
_CANCELLING = ("expm1", "log1p")
_TIDY = ("const_elimination", "dead_code_elimination", "cast_optimization", "dead_code_elimination")
# These are coremltools' default passes in their order, without two kinds. Those that merge arithmetic would undo the
# rescaling for float16, and mix float32 operators with others. ``add_int16_cast`` cuts integers over 32,767.
_PASSES = (
    *("cast_optimization", "noop_elimination", "const_elimination", "sanitize_input_output_names"),
    *("select_optimization", "add_conv_transpose_output_shape", "const_deduplication", "remove_symbolic_reshape"),
    *("noop_elimination", "rank0_expand_dims_swap", "fuse_pad_conv", "merge_consecutive_reshapes"),
    *("merge_consecutive_transposes", "fuse_transpose_matmul", "reduce_transposes", "dead_code_elimination"),
    *("dedup_op_and_var_names", "add_fp16_cast", "guard_negative_gather_indices", *_TIDY),
    *("const_elimination", "const_deduplication"),
    *("dead_code_elimination", "merge_affine_dequantize_with_consecutive_ops", "expand_dynamic_linear"),
    *("noop_elimination", "dedup_op_and_var_names", "remove_redundant_ops", "topological_reorder"),
    "dead_code_elimination",
)


def scope(options: Options, is_float16: bool) -> Callable[[etx.Context], contextlib.AbstractContextManager[None]]:
    """Return the recipe's scope, inside which ExecuTorch has this module convert the partitions."""

    def enter(context: etx.Context) -> contextlib.AbstractContextManager[None]:
        context.state |= {_FORECAST: Forecast(options, is_float16), _STATES: []}
        return _compat.converting_with(functools.partial(_payload, options, is_float16, context))

    return enter


def figures(context: etx.Context) -> dict[str, Any]:
    """Return what the manifest says of the partitions, and add the summary's notes."""
    forecast: Forecast = context.state[_FORECAST]
    if forecast.operators:
        context.note(forecast.summary())
    if states := context.state[_STATES]:
        context.note(f"Core ML keeps {len(states)} of the buffers as its state, in float16.")
    return {"neural_engine": forecast.report(), "state": states}


def _payload(options: Options, is_float16: bool, context: etx.Context, partition: ExportedProgram) -> bytes:
    graph = _subgraph(partition)
    in_float16 = {node.name for node in graph.calls if is_float16 and not _needs_float32(node)}
    graph = dataclasses.replace(graph, constants=kernels.rounded(graph, in_float16))
    with _compat.building(), tempfile.TemporaryDirectory() as folder:
        shapes = sizes.declare(graph.input_shapes, options)
        try:
            program = translate(graph, options.target)
        except TranslationError as error:
            raise etx.ExportError(
                f"coremltools cannot convert {op_name(error.node)} in {module_name(error.node)}: {error.__cause__}",
                "Name that module with --keep-on-cpu, and do not skip the pass coreml/placement.",
                code="lowering-failed",
            ) from error
        model = ct.convert(
            program,
            source="milinternal",
            convert_to="mlprogram",
            inputs=[ct.TensorType(name, shape) for name, shape in zip(graph.input_names, shapes, strict=True)],
            minimum_deployment_target=ct.target[f"iOS{options.target}"],
            compute_precision=ct.transform.FP16ComputePrecision(lambda item: _compat.origin(item) in in_float16),
            pass_pipeline=ct.PassPipeline([f"common::{name}" for name in _PASSES], "etx"),
            skip_model_load=True,
            package_dir=str(Path(folder, "model.mlpackage")),
        )
        specification, weights = model.get_spec(), Path(model.weights_dir, "weight.bin")
        _compat.without_date(specification)
        package = Package(
            specification.SerializeToString(deterministic=True),
            weights.read_bytes() if weights.exists() else b"",
            graph.input_names,
            [item.name for item in specification.description.output],
        )
    context.state[_FORECAST].add(graph, program.functions["main"])
    context.state[_STATES] += [partition.graph_signature.inputs_to_buffers[node.name] for node in graph.state]
    return package.to_bytes(options.compute_units)


def _subgraph(partition: ExportedProgram) -> Subgraph:
    graph, constants, state = partition.graph, Constants(partition), nodes.updates(partition)
    results: Any = zip(graph.output_node().args[0], partition.graph_signature.output_specs, strict=True)  # type: ignore[arg-type]
    return Subgraph(
        [node for node in graph.nodes if node.op == "call_function"],
        [node for node in graph.find_nodes(op="placeholder") if node not in constants and node not in state],
        [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT],
        constants,
        state,
    )


def _needs_float32(node: Node) -> bool:
    """A weight has the precision of its layer. The frontend computes some operators on integers through floats."""
    if nodes.is_weight(node):
        return any(map(_needs_float32, node.users))
    has_floats = any(x.is_floating_point() for item in (node, *node.all_input_nodes) for x in nodes.tensors(item))
    return not has_floats or nodes.kind(node) in _CANCELLING or bool(get_mark(node, marks.FLOAT32))
