"""This module holds the private names and formats of ExecuTorch and OpenVINO that this plugin uses.

It is the plugin's only import of OpenVINO. ``test_openvino_compat.py`` fails when a name moves.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import etx


@contextlib.contextmanager
def _without_telemetry() -> Iterator[None]:
    """OpenVINO and nncf report to Intel as they are imported, unless these variables are set. Both remember that."""
    before = {name: os.environ.get(name) for name in ("OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI")}
    os.environ.update(dict.fromkeys(before, "1"))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


with _without_telemetry():
    import nncf.telemetry  # noqa: F401
    import openvino
    from executorch.backends.openvino._passes import DecomposeFloorDividePass
    from executorch.backends.openvino.preprocess import OpenvinoBackend
    from executorch.exir.backend.backend_details import PreprocessResult
    from executorch.exir.dialects._ops import ops as exir_ops
    from executorch.exir.passes.memory_format_ops_pass import DimOrderOpsRevertPass
    from openvino.frontend import FrontEndManager
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder
    from openvino.frontend.pytorch.torchdynamo.op_support import OperatorSupport

__all__ = ["openvino"]

BACKEND = OpenvinoBackend.__name__
ATEN_CAST = torch.ops.aten._to_copy.default
edge = exir_ops.edge.aten
quantized = exir_ops.edge.quantized_decomposed
EDGE_CAST = exir_ops.edge.dim_order_ops._to_dim_order_copy.default
OPERATORS = frozenset(name.removeprefix("torch.ops.") for name in OperatorSupport({})._support_dict)

# A layer with this attribute is not given a 16-bit type as the program is loaded.
KEEP_PRECISION = {"name": "DisablePrecisionConversion", "version": "0", "value": "dynamic:dynamic"}
# OpenVINO's generated kernels ignore that attribute. This setting keeps it from making any.
NO_GENERATED_KERNELS = {"SNIPPETS_MODE": "DISABLE"}
_KEY = np.frombuffer(bytes.fromhex("306070020408 3f6f7274787f"), np.uint8)


def scrambled(text: bytes) -> bytes:
    """Scramble a compiled model's XML as the runtime expects when it is given no key. A second call undoes it."""
    return (np.frombuffer(text, np.uint8) ^ np.resize(_KEY, len(text))).tobytes()


def converted(partition: ExportedProgram) -> Any:
    """Convert a partition to an OpenVINO model."""
    for step in (DimOrderOpsRevertPass(), DecomposeFloorDividePass()):
        partition._graph_module = step(partition.graph_module).graph_module
    frontend = FrontEndManager().load_by_framework("pytorch")
    decoder = TorchFXPythonDecoder(partition.module())  # The frontend does not keep it alive.
    return frontend.convert(frontend.load(decoder))


def compiling_with(function: Callable[[ExportedProgram], bytes]) -> contextlib.AbstractContextManager[None]:
    """Compile each partition with ``function``, since ExecuTorch's backend gives the compiler no configuration."""

    def preprocess(_original: Any, _backend: type, partition: ExportedProgram, _specs: Any) -> PreprocessResult:
        return PreprocessResult(function(partition))

    return etx.patch(OpenvinoBackend, "preprocess", preprocess)
