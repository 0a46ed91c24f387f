"""The patches of ExecuTorch that lowering and serialization need."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx._compat.patching import replaced
from etx._compat.torch_compat import depends_on_values, is_plain_fake, sizes_of, typical_size


@contextlib.contextmanager
def without_comparing_symbols() -> Iterator[None]:
    """A pass fails if a body's inputs have other symbols afterwards, and each tracing renames u0 and its like."""
    from executorch.exir.pass_base import ExportPass, _ExportPassBase

    usual = ExportPass.call_submodule

    def call(self: Any, module: GraphModule, inputs: Any) -> Any:
        values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
        return (_ExportPassBase.call_submodule if any(map(depends_on_values, values)) else usual)(self, module, inputs)

    with (
        replaced(_ExportPassBase, "_validate_symbolic_input_snapshots", lambda *_: None),
        replaced(ExportPass, "call_submodule", call),
    ):
        yield


def ordering_any_strides() -> contextlib.AbstractContextManager[None]:
    """ExecuTorch finds a tensor's layout by sorting its strides, and cannot compare those that depend on values."""
    from executorch.exir import tensor

    usual = tensor.dim_order_from_stride

    def order(*strides_and_sizes: Sequence[Any]) -> Any:  # ExecuTorch 1.5 gives no sizes.
        is_unknown = any(map(depends_on_values, strides_and_sizes[0]))
        return usual(*(tuple(map(typical_size, item)) if is_unknown and item else item for item in strides_and_sizes))

    return replaced(tensor, "dim_order_from_stride", order)


def sorting_the_output_last() -> contextlib.AbstractContextManager[None]:
    """ExecuTorch 1.5 sorts a graph after each partition, and may put a model's assertion after its output."""
    from executorch.exir import lowered_backend_module

    if (usual := getattr(lowered_backend_module, "legalize_graph", None)) is None:
        return contextlib.nullcontext()

    def sort(module: GraphModule) -> GraphModule:
        graph = usual(module).graph
        next(iter(reversed(graph.nodes))).append(graph.find_nodes(op="output")[0])
        return module

    return replaced(lowered_backend_module, "legalize_graph", sort)


@contextlib.contextmanager
def rejections(report: Callable[[Node, str], None]) -> Iterator[None]:
    """Hear why partitioners refuse nodes. They only log it, and debug logging makes some backends dump files."""
    from executorch.exir.backend.utils import WhyNoPartition, WhyNoPartitionReporter

    def listening(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def method(self: object, node: Node, reason: str) -> None:
            report(node, reason)
            original(self, node, reason)

        return method

    with (
        replaced(WhyNoPartition, "__call__", listening(WhyNoPartition.__call__)),
        replaced(WhyNoPartitionReporter, "report_reject", listening(WhyNoPartitionReporter.report_reject)),
    ):
        yield


@contextlib.contextmanager
def without_tracing_partitions() -> Iterator[None]:
    """``to_executorch`` twice runs each partition's graph on fake tensors, for shapes that the graph already has."""
    from executorch.exir.delegate import executorch_call_delegate
    from torch._subclasses.fake_tensor import FakeTensorMode

    table = executorch_call_delegate.python_key_table
    usual = table[FakeTensorMode]

    def call(mode: Any, partition: Any, *args: Any) -> Any:
        program = partition.original_module
        nodes = program.graph.find_nodes(op="placeholder")
        taken = [node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs]
        results = [node.meta.get("val") for node in program.graph.output_node().args[0]]
        is_known = all(
            is_plain_fake(item) and item.fake_mode is mode and not depends_on_values(item) for item in results
        )
        # Each tracing has new symbols, u0 and so on, for the numbers that are read from tensors.
        given, traced = (re.sub(r"\bu[0-9]+", "u", repr(list(map(sizes_of, values)))) for values in (args, taken))
        if not is_known or given != traced:
            return usual(mode, partition, *args)
        with mode:
            return [torch.empty_strided(item.shape, item.stride(), dtype=item.dtype) for item in results]

    table[FakeTensorMode] = call
    try:
        yield
    finally:
        table[FakeTensorMode] = usual
