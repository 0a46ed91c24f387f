"""These functions run in the compiler's process, which loads Qualcomm's libraries and never imports torch."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as adaptor

import etx
from etx_plugin_qualcomm.records import Operator, Tensor
from etx_plugin_qualcomm.sdk import Libraries

_LOG_BYTES = 1 << 16


def accepts(libraries: Libraries, options: bytes, graphs: Sequence[Sequence[Operator]]) -> list[bool]:
    """Tell for each graph whether QNN's validator takes all its operators."""
    manager = _manager(libraries, options)
    return [manager.IsNodeSupportedByBackend([item.GetOpWrapper() for item in _native(graph)]) for graph in graphs]


def compile_graph(libraries: Libraries, options: bytes, method: str, graph: Sequence[Operator]) -> bytes | list[str]:
    """Return the context binary, or else the errors that the compiler has logged."""
    manager, operators = _manager(libraries, options), _native(graph)
    manager.InitContext([method])
    try:
        return bytes(manager.Compile([method], [[item.GetOpWrapper() for item in operators]])) or _logged_errors()
    finally:
        manager.DestroyContext()


@functools.cache
def _manager(libraries: Libraries, options: bytes) -> Any:
    libraries.load()
    manager = adaptor.QnnManager(options)
    if manager.InitBackend().value:
        raise etx.ExportError(
            f"QNN {libraries.release} could not be started for this chip. {' '.join(_logged_errors()[:2])}",
            "Choose another soc, or use a release of QNN that knows it.",
            code="qualcomm/compiler-failed",
        )
    return manager


def _native(graph: Sequence[Operator]) -> list[Any]:
    @functools.cache
    def native(tensor: Tensor) -> Any:
        return adaptor.TensorWrapper(*tensor.arguments)

    found = []
    for operator in graph:
        found.append(made := adaptor.PyQnnOpWrapper(operator.name, operator.package, operator.kind))
        made.AddInputTensors(list(map(native, operator.inputs)))
        made.AddOutputTensors(list(map(native, operator.outputs)))
        for arguments in operator.scalars:
            made.AddScalarParam(*arguments)
        for arguments in operator.arrays:
            made.AddTensorParam(*arguments)
    return found


def _logged_errors() -> list[str]:
    """Return the errors of this call. A worker's standard error is a file that is emptied before each call."""
    log = os.pread(2, _LOG_BYTES, 0).decode(errors="replace")
    lines = re.findall(r"^\[ERROR\] \[Qnn ExecuTorch\]:(?: +<E>)?(.*)", log, re.M)
    return [" ".join(line.split()) for line in lines if "GraphHtpSettings" not in line]  # Every graph logs that one.
