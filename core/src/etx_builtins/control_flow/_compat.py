"""This module holds the private names of torch and ExecuTorch that capturing and lowering a body rely on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    ShapeEnv,
    free_unbacked_symbols,
)

from etx._compat.patching import Function, patch
from etx._compat.torch_compat import map_instances, map_tensors


def collect_named_data(manager: Any, program: ExportedProgram) -> None:
    """Give the manager the weights of the partitions that ``program`` has gained since the manager was made."""
    from executorch.exir.program._program import collect_named_data_store_from_exported_program

    collect_named_data_store_from_exported_program(program, manager._named_data_store)


def needs_a_value(error: BaseException) -> bool:
    """Tell whether tracing raised ``error`` because it knows no tensor's values."""
    return isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException | PendingUnbackedSymbolNotFound)


def tracer() -> Any:
    """Return the tracer that records this thread's operators. There is none inside an operator, or under Dynamo."""
    mode = None if torch.compiler.is_dynamo_compiling() else proxy_tensor.get_proxy_mode()
    return mode and mode.tracer


def node_of(value: torch.Tensor) -> Node:
    """Return the node that the tracer has for a tensor."""
    return tracer().unwrap_proxy(value).node


def has_known_value(x: torch.Tensor) -> bool:
    """Tell whether tracing knows a tensor's value, as it does for one that was made from a Python number."""
    return not isinstance(x, FakeTensor) or x.constant is not None


def record_call(target: Any, args: Any, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Add a call to the graph without running it, and return new tensors for its results, shaped as ``like``."""
    own = tracer()
    proxies = map_instances(Node, lambda node: torch.fx.Proxy(node, own), map_tensors(node_of, args))
    proxy = own.create_proxy("call_function", target, proxies, {})
    with proxy_tensor.disable_proxy_modes_tracing():
        results = tuple(x.new_empty(list(map(_untracked, x.shape))) for x in like)
    return list(proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=own))


def _untracked(size: Any) -> Any:
    """Return an equal size for which the tracer has no node yet."""
    return size if isinstance(size, int) else size.node.shape_env.create_symintnode(size.node.expr, hint=size.node.hint)


@contextmanager
def keeping_the_module_stack() -> Iterator[None]:
    """Restore the tracer's stack of modules. An exception that passes through a module leaves that on it."""
    stack = tracer().module_stack
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()


def is_mode_switch(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def around_each_module(function: Function) -> AbstractContextManager[None]:
    """Send each call of a module, with its hooks, to ``function(original, module, *args, **kwargs)``."""
    return patch(torch.nn.Module, "_call_impl", function)


def ignoring_checks_of_known_sizes(is_active: Callable[[Any], bool]) -> AbstractContextManager[None]:
    """Keep tracing from taking a check for a fact, if ``is_active`` holds for its data-dependent symbols."""

    def check(original: Function, environment: Any, expression: Any, *args: Any, **kwargs: Any) -> bool:
        symbols = free_unbacked_symbols(expression)
        return bool(symbols and is_active(symbols)) or original(environment, expression, *args, **kwargs)

    return patch(ShapeEnv, "guard_or_defer_runtime_assert", check)


def known_sizes() -> set[Any]:
    """Return the symbols that tracing has made so far."""
    mode: Any = detect_fake_mode()
    return set(mode.shape_env.var_to_range)


def forget_counts() -> None:
    """Have ``nonzero`` and ``item`` make a new symbol. For a tensor that they have seen, they would reuse the last."""
    mode: Any = detect_fake_mode()
    mode.epoch += 1


def attributes(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts that hold a module's plain attributes and its buffers."""
    return vars(module), module._buffers
