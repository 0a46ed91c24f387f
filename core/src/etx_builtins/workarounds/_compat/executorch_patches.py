"""This module holds the patches of ExecuTorch that work around its faults in lowering and serialization."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from etx._compat.patching import Function, patch
from etx._compat.torch_compat import depends_on_values, is_plain_fake, sizes_of, typical_size


@contextmanager
def ordering_any_strides() -> Iterator[None]:
    """Let ExecuTorch find the layout of a tensor whose strides depend on values. It sorts them, and cannot compare."""
    from executorch.exir import tensor
    from executorch.exir.passes import memory_format_ops_pass, replace_view_copy_with_view_pass

    def order(original: Function, *strides_and_sizes: Sequence[Any]) -> Any:  # ExecuTorch 1.5 gives no sizes.
        if not any(map(depends_on_values, strides_and_sizes[0])):
            return original(*strides_and_sizes)
        return original(*(item and tuple(map(typical_size, item)) for item in strides_and_sizes))

    with ExitStack() as stack:
        for module in (tensor, memory_format_ops_pass, replace_view_copy_with_view_pass):
            stack.enter_context(patch(module, "dim_order_from_stride", order, default=tensor.dim_order_from_stride))
        yield


def sorting_the_output_last() -> AbstractContextManager[None]:
    """Keep the output last when ExecuTorch 1.5 sorts a graph after a partition. It may put an assertion later."""
    from executorch.exir import lowered_backend_module as lowering

    def sort(original: Function, module: GraphModule) -> GraphModule:
        graph = original(module).graph
        next(iter(reversed(graph.nodes))).append(graph.find_nodes(op="output")[0])
        return module

    return patch(lowering, "legalize_graph", sort) if hasattr(lowering, "legalize_graph") else nullcontext()


def copying_constants_in_lists() -> AbstractContextManager[None]:
    """ExecuTorch 1.5 copies a constant for each reader, but not where a list holds it, as in ``cat``."""
    from executorch.exir.backend import utils

    def duplicate(original: Function, program: Any, name: str) -> set[str]:
        constant = next(node for node in program.graph.find_nodes(op="placeholder") if node.name == name)
        readers = list(constant.users)[1:]
        copies: set[str] = original(program, name)
        made = [node for node in program.graph.find_nodes(op="placeholder") if node.target in copies]
        for reader, copy in zip(readers, made, strict=True):
            reader.replace_input_with(constant, copy)
        return copies

    return (
        nullcontext()
        if hasattr(utils, "duplicate_constant_nodes")
        else patch(utils, "duplicate_constant_node", duplicate)
    )


def lifting_constants_in_order() -> AbstractContextManager[None]:
    """In a program that has only stored inputs, ExecuTorch lifts constants in the reverse order of their signature."""
    from executorch.exir.program import _program

    def lift(original: Function, program: Any) -> Any:
        original(program)
        if not program.graph_signature.user_inputs:
            names = [node.name for node in program.graph.find_nodes(op="placeholder")]
            program.graph_signature.input_specs.sort(key=lambda spec: names.index(spec.arg.name))
        return program

    return patch(_program, "lift_constant_tensor_pass", lift)


def without_tracing_partitions() -> AbstractContextManager[None]:
    """Take the shapes of a partition's results from its graph. ``to_executorch`` would trace it twice to find them."""
    from executorch.exir.delegate import executorch_call_delegate
    from torch._subclasses.fake_tensor import FakeTensorMode

    def call(original: Function, mode: Any, partition: Any, *args: Any) -> Any:
        program = partition.original_module
        nodes = program.graph.find_nodes(op="placeholder")
        taken = [node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs]
        # The new values of the buffers that the backend keeps come first, and are not among the call's results.
        kept = len(program.graph_signature.buffers_to_mutate)
        results = [node.meta.get("val") for node in program.graph.output_node().args[0][kept:]]
        is_known = all(
            is_plain_fake(item) and item.fake_mode is mode and not depends_on_values(item) for item in results
        )
        # Each tracing has new symbols, u0 and so on, for the numbers that are read from tensors.
        given, traced = (re.sub(r"\bu[0-9]+", "u", repr(list(map(sizes_of, values)))) for values in (args, taken))
        if not is_known or given != traced:
            return original(mode, partition, *args)
        with mode:
            return [torch.empty_strided(item.shape, item.stride(), dtype=item.dtype) for item in results]

    return patch(executorch_call_delegate.python_key_table, FakeTensorMode, call)
