"""This module holds the private names and the messages of torch that the core relies on."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
# Calls an operator on copies of the arguments that it writes to, and returns those after its own result.
FUNCTIONAL_CALL = torch.ops.higher_order.auto_functionalized
READ_NUMBER = torch.ops.aten._local_scalar_dense.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
COND, SCAN, WHILE_LOOP = cond_op, scan_op, while_loop_op
MAP = torch.ops.higher_order.map_impl
# A ``with torch.no_grad()`` and a ``with torch.autocast()``, as a graph has them.
GRAD_MODE, AUTOCAST = wrap_with_set_grad_enabled, wrap_with_autocast
FUNCTIONAL_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default


def registered_leaves(value: Any) -> list[Any] | None:
    """Return the contents of a container that torch knows, such as a key-value cache, or None for another value."""
    return None if pytree.tree_is_leaf(value) else pytree.tree_leaves(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, function, value)


def map_instances(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    return pytree.tree_map_only(kind, function, value)


def flatten(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value)


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    return pytree.tree_unflatten(leaves, spec)


def flat_call_graph(inputs: Sequence[str], outputs: int) -> list[ModuleCallEntry]:
    """Return the calling convention of a program that takes and returns plain tuples of tensors."""
    in_spec = pytree.tree_structure(((0,) * len(inputs), {}))
    out_spec = pytree.tree_structure((0,) * outputs)
    return [ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec, list(inputs)))]


def unlift(program: ExportedProgram) -> GraphModule:
    """Return a module that shares the program's weights. It does not check its inputs, since the signature does."""
    module = program.module(check_guards=False)
    module.validate_inputs = False  # type: ignore[assignment]
    return module


def schema(node: Node) -> Any:
    return schema_of(node.target)


def schema_of(target: Any) -> Any:
    return getattr(target, "_schema", None)


def is_aten_dialect(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def write_count(value: Any) -> int:
    """Return how often a tensor has been written to in place."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _fake_mode_of(graph: Graph) -> Any:
    values = (node.meta.get("val") for node in reversed(graph.nodes))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


@contextlib.contextmanager
def fake_mode(graph: Graph) -> Iterator[None]:
    # Without Python's dispatcher, some operators, such as pad, fix a dynamic size at the example's.
    with _fake_mode_of(graph) or contextlib.nullcontext(), enable_python_dispatcher():
        yield
    forget_pending_sizes(graph)


def forget_pending_sizes(graph: Graph) -> None:
    """Drop the data-dependent sizes that were just made. The next tracing would ask which of its results have them."""
    if (mode := _fake_mode_of(graph)) and mode.shape_env:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()


def fake_tensor(graph: Graph, tensor: torch.Tensor) -> torch.Tensor:
    return _fake_mode_of(graph).from_tensor(tensor, static_shapes=True)


def traced(graph: Graph, function: Callable[..., Any], values: Sequence[Any]) -> GraphModule:
    """Trace ``function`` on values of ``graph``'s nodes. Composite operators such as ``linear`` stay whole."""
    with fake_mode(graph), torch.no_grad(), torch.fx.traceback.preserve_node_meta():
        # Two nodes may have one value, and tracing would take them for one.
        distinct = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
        module = make_fx(function, pre_dispatch=True, _allow_non_fake_inputs=True)(*distinct)
        # Passes take a graph for functional, and would lose a write that is only seen through a view.
        writes = any(not node.users and re.match(r"aten\.\w+_\.", str(node.target)) for node in module.graph.nodes)
        return make_fx(torch.func.functionalize(module), _allow_non_fake_inputs=True)(*distinct) if writes else module


def intercepting_operators(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> TorchDispatchMode:
    """Inside this context, each operator that eager code reaches goes through ``call(operator, args, kwargs)``."""

    class Intercepting(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {}) if is_aten_dialect(func) else func(*args, **(kwargs or {}))

    return Intercepting()


def depends_on_values(value: Any) -> bool:
    """Return whether a node's value is a number that was read from a tensor, or has such a number as a size."""
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymBool) and bool(free_unbacked_symbols(value))


def size_expression(size: torch.SymInt) -> Any:
    return size.node.expr


def size_hint(size: torch.SymInt) -> Any:
    return size.node.hint


def size_range(size: int | torch.SymInt) -> tuple[int, int | None]:
    """Return the lowest and the highest value of a size. The highest is None if the size has no bound."""
    if isinstance(size, int):
        return size, size
    environment: Any = size.node.shape_env
    ends = environment.bound_sympy(size.node.expr)
    return int(ends.lower) if ends.lower.is_Integer else 0, int(ends.upper) if ends.upper.is_Integer else None


def typical_size(size: int | torch.SymInt) -> int:
    """Return the size for the example. A data-dependent number counts as 3, since tracing specializes 0 and 1."""
    if isinstance(size, int):
        return size
    environment: Any = size.node.shape_env
    ranges = {symbol: environment.var_to_range[symbol] for symbol in free_unbacked_symbols(size)}
    chosen = size.node.expr.xreplace({symbol: max(min(3, ends.upper), ends.lower) for symbol, ends in ranges.items()})
    return int(chosen if isinstance(chosen, int) else chosen.xreplace(environment.backed_var_to_val))


def translated_size(size: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    """Express a size of one tracing in the symbols of another. Each pair has an old size and the new one for it."""
    if isinstance(size, int):
        return size
    known = {size_expression(old): new for old, new in pairs if isinstance(old, torch.SymInt)}
    names = {expression: sympy.Dummy(integer=True) for expression in known}
    values = {names[expression]: new for expression, new in known.items()}
    return sympy_interp(PythonReferenceAnalysis, values, size_expression(size).xreplace(names))


def dim_hint(dim: Any) -> str | None:
    """Return ``AUTO``, ``DYNAMIC`` or ``STATIC`` for ``Dim.AUTO`` and its like, and None for a named Dim."""
    return dim.type.name if isinstance(dim, type(torch.export.Dim.AUTO)) else None


def violated_constraint(errors: Sequence[BaseException]) -> str | None:
    """Return why tracing refused the dynamic shapes, or None if an error and its causes are about something else."""
    if not any("Constraints violated" in str(e) or "ConstraintViolation" in type(e).__name__ for e in errors):
        return None
    return (re.findall(r"^\s*- (.*)", str(errors[0]), re.MULTILINE) or [str(errors[0])])[0]


def place_that_fixed(program: ExportedProgram) -> tuple[str, int] | None:
    """Return the file and line at which tracing first took a dynamic size for a constant."""
    for guard in _fake_mode_of(program.graph).shape_env.guards:
        frame = guard.sloc.framework_loc
        if (
            guard.expr.is_Equality
            and guard.expr.rhs.is_number
            and guard.expr.lhs.is_Symbol
            and hasattr(frame, "lineno")
        ):
            return frame.filename, frame.lineno
    return None


def define_quantized_operators() -> None:
    importlib.import_module("torch.ao.quantization.fx._decomposed")


def functional_variant(namespace: str, name: str, overload: str) -> tuple[Any, list[Any], bool] | None:
    """Return an ``out`` overload's functional form, the arguments that it takes, and whether it has several results."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None:
        return None
    saved = getattr(packet, overload or "default", None) or packet.default
    arguments = [argument for argument in saved._schema.arguments if not argument.is_out]
    wanted = [(argument.name, str(argument.type)) for argument in arguments]
    for candidate in (getattr(packet, other) for other in packet.overloads()):
        declared = candidate._schema.arguments
        # The functional form of a factory also takes a type and a device, which ``out`` decides here.
        kept = [item for item in declared if not item.kwarg_only or item.name in dict(wanted)]
        if [(item.name, str(item.type)) for item in kept] == wanted and not any(item.is_out for item in declared):
            return candidate, arguments, len(candidate._schema.returns) > 1
    return None


def is_plain_fake(value: Any) -> bool:
    """Return whether a node's value is a fake tensor, and not a subclass that tracing has yet to take apart."""
    return type(value) is FakeTensor


def sizes_of(value: Any) -> Any:
    return (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value
