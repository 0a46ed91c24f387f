"""Every private name and format of ExecuTorch and OpenVINO that this plugin uses, and its only import of OpenVINO.

``test_openvino_compat.py`` fails when one moves.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.export import ExportedProgram

# Both libraries report to Intel as they are imported, and read these again for each later event.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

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
    """A compiled model's XML as the runtime reads it when given no key, or the reverse."""
    return (np.frombuffer(text, np.uint8) ^ np.resize(_KEY, len(text))).tobytes()


def converted(partition: ExportedProgram) -> Any:
    """As OpenVINO's model."""
    for step in (DimOrderOpsRevertPass(), DecomposeFloorDividePass()):
        partition._graph_module = step(partition.graph_module).graph_module
    frontend = FrontEndManager().load_by_framework("pytorch")
    decoder = TorchFXPythonDecoder(partition.module())  # The frontend does not keep it alive.
    return frontend.convert(frontend.load(decoder))


@contextlib.contextmanager
def compiling_with(function: Callable[[ExportedProgram], bytes]) -> Iterator[None]:
    """ExecuTorch's backend passes no configuration on to the compiler, so ``function`` takes its place."""
    usual = vars(OpenvinoBackend)["preprocess"]
    OpenvinoBackend.preprocess = staticmethod(lambda partition, _specs: PreprocessResult(function(partition)))
    try:
        yield
    finally:
        OpenvinoBackend.preprocess = usual
