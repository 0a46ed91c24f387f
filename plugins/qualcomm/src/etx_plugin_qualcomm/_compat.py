"""This module holds the private names and formats of ExecuTorch that this plugin uses.

``test_qualcomm_compat.py`` fails when one moves. ExecuTorch's quantizer, partitioner and backend for Qualcomm, and its
functions that make compile specs, may download an SDK or turn off MKL-DNN for the whole process. None of them is used.
"""

from __future__ import annotations

import collections
import functools
import inspect
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from executorch.backends.qualcomm.builders import node_visitor_manager, op_embedding
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor
from executorch.backends.qualcomm.serialization import qc_schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer
from executorch.backends.qualcomm.utils import constants
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule

import etx
from etx_plugin_qualcomm import records

edge = exir_ops.edge.aten
quantized = exir_ops.edge.quantized_decomposed
CAST = edge._to_copy.default
SOFTMAX = edge._softmax.default
ATEN_CAST = torch.ops.aten._to_copy.default
# The key of a node's metadata under which the builders look for its scale, zero point and range.
ENCODING = constants.QCOM_QUANT_ATTRS
# ExecuTorch finds a backend by its class's name, and has a class of its own with the runtime's name for this one.
OWN_BACKEND, RUNTIME_BACKEND = "EtxQnnBackend", "QnnBackend"
# A partition starts with a magic number and this signature. The runtime loads partitions of one signature only once.
_SIGNATURE = struct.Struct("<4x8s")


@functools.cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode()


def activation(sizes: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor without data, which is how the builders tell an activation from a constant."""
    with _fake_mode():
        return torch.empty(sizes, dtype=dtype)


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """Return the function by which the conversion to the Edge dialect would replace an operator, if there is one."""
    if inspect.isfunction(function := _decompositions().get(operator)):
        return function

    def natively(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # Tracing would otherwise record the operator itself.
            return operator.decompose(*args, **kwargs)

    return natively if operator._can_decompose() else None


def result_shapes(step: Any) -> list[list[int]]:
    """Return the shapes of the results whose gradients a node of autograd takes."""
    return [list(item.shape) for item in step._input_metadata]


def in_blocks() -> Any:
    """Return the operator by which the builders recognize an encoding with a scale for each block."""
    return exir_ops.edge.torchao.dequantize_affine.default


def build(module: GraphModule) -> list[records.Operator]:
    """Have ExecuTorch's builders describe each node as operators of QNN. The module holds its constants itself."""
    program = SimpleNamespace(graph_module=module, graph_signature=ExportGraphSignature([], []))
    builders = node_visitor_manager.get_node_visitors(program)
    tensors: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    found: list[records.Operator] = []
    with (
        etx.patch(PyQnnManagerAdaptor, "TensorWrapper", lambda _, *arguments: records.Tensor.of(*arguments)),
        etx.patch(PyQnnManagerAdaptor, "PyQnnOpWrapper", lambda _, *arguments: records.Operator(*arguments)),
        # This would load the libraries of QNN_SDK_ROOT, to choose between two forms that are the same for our tables.
        etx.patch(op_embedding, "is_qnn_sdk_version_less_than", lambda *_: True),
    ):
        for node in module.graph.nodes:
            if node.op == "call_function":
                made = builders[node.target.__name__].define_node(node, tensors)
                found += made if isinstance(made, list) else filter(None, [made])
    return found


def known_socs() -> dict[str, int]:
    """Return the chips that the installed ExecuTorch has settings for, each with its version of Hexagon."""
    return {chip.name: int(info.htp_info.htp_arch) for chip, info in qc_schema._soc_info_table.items()}


@functools.cache
def compile_options(soc: str, is_float: bool) -> bytes:
    """Return the settings for the compiler and the runtime."""
    precisions = qc_schema.QnnExecuTorchHtpPrecision
    htp = qc_schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=qc_schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        precision=precisions.kHtpFp16 if is_float else precisions.kHtpQuantized,
    )
    options = qc_schema.QnnExecuTorchOptions(
        qc_schema._soc_info_table[qc_schema.QcomChipset[soc]],
        qc_schema.QnnExecuTorchBackendOptions(qc_schema.QnnExecuTorchBackendType.kHtpBackend, htp),
        log_level=qc_schema.QnnExecuTorchLogLevel.kLogLevelError,
    )
    return bytes(option_to_flatbuffer(options))


def compile_specs(options: bytes) -> list[CompileSpec]:
    return [CompileSpec(constants.QCOM_QNN_COMPILE_SPEC, options)]


def without_signature(partition: bytes) -> bytes:
    return partition[_SIGNATURE.size :]


def with_signature(partition: bytes, signature: bytes) -> bytes:
    """Return the partition with the first 8 bytes of ``signature`` in place of the time at which it was compiled."""
    return partition[:4] + signature[:8] + without_signature(partition)


def as_qnn_partitions(program: ExportedProgram, _context: etx.Context) -> ExportedProgram:
    """Give this plugin's partitions the id of the backend in ExecuTorch's runtime that runs them."""
    for partition in get_lowered_backend_modules(program.graph_module):
        if partition.backend_id == OWN_BACKEND:
            partition._backend_id = RUNTIME_BACKEND
    return program


def block_observer(block_size: tuple[int, ...]) -> Any:
    """Return the constructor of an observer that gives each block of a weight a scale."""
    from executorch.backends.qualcomm.quantizer.observers.per_block_param_observer import PerBlockParamObserver

    return PerBlockParamObserver.with_args(block_size=block_size, eps=2**-32)
