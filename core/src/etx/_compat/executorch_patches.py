"""This module holds the patches of ExecuTorch that lowering and serialization need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from etx._compat.patching import Function, patch
from etx._compat.torch_compat import depends_on_values


@contextlib.contextmanager
def without_comparing_symbols() -> Iterator[None]:
    """Let a pass rename the symbols in a body's inputs. Each tracing gives a data-dependent size a new symbol."""
    from executorch.exir.pass_base import ExportPass, _ExportPassBase

    def call(original: Function, export_pass: Any, module: GraphModule, inputs: Any) -> Any:
        values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        chosen = _ExportPassBase.call_submodule if any(map(depends_on_values, values)) else original
        return chosen(export_pass, module, inputs)

    with (
        patch(_ExportPassBase, "_validate_symbolic_input_snapshots", lambda *_: None),
        patch(ExportPass, "call_submodule", call),
    ):
        yield


@contextlib.contextmanager
def rejections(report: Callable[[Node, str], None]) -> Iterator[None]:
    """Call ``report(node, reason)`` for each node that a partitioner refuses."""
    # Partitioners only log the reason, and debug logging makes some backends dump files.
    from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter

    def listen(original: Function, reporter: object, node: Node, reason: str) -> None:
        report(node, reason)
        original(reporter, node, reason)

    with patch(WhyNoPartition, "__call__", listen), patch(WhyNoPartitionReporter, "report_reject", listen):
        yield
