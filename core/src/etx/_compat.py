"""Every private name and every message of torch or ExecuTorch that the core relies on.

``test_compat.py`` fails when one moves.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
# Calls an operator on copies of the arguments that it writes to, and returns those after its own result.
FUNCTIONAL_CALL = torch.ops.higher_order.auto_functionalized
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
COND, SCAN, WHILE_LOOP = cond_op, scan_op, while_loop_op
MAP = torch.ops.higher_order.map_impl
# A ``with torch.no_grad()`` and a ``with torch.autocast()``, as a graph has them.
GRAD_MODE, AUTOCAST = wrap_with_set_grad_enabled, wrap_with_autocast
FUNCTIONAL_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default


def registered_leaves(value: Any) -> list[Any] | None:
    """The contents of a container class that was registered with torch, such as a key-value cache."""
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
    """The calling convention of a program that takes and returns plain tuples of tensors."""
    in_spec = pytree.tree_structure(((0,) * len(inputs), {}))
    out_spec = pytree.tree_structure((0,) * outputs)
    return [ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec, list(inputs)))]


def unlift(program: ExportedProgram) -> GraphModule:
    """A module that shares the program's weights and does not check its inputs: the signature does that."""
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
    """How often a tensor has been written to in place."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _fake_mode_of(graph: Graph) -> Any:
    values = (node.meta.get("val") for node in reversed(graph.nodes))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


@contextlib.contextmanager
def fake_mode(graph: Graph) -> Iterator[None]:
    # Without Python's dispatcher, some operators, such as pad, fix a dynamic size at the example's.
    with (mode := _fake_mode_of(graph)) or contextlib.nullcontext(), enable_python_dispatcher():
        yield
    if mode and mode.shape_env:  # The next tracing would ask which of its results have the new sizes.
        mode.shape_env.pending_fresh_unbacked_symbols.clear()


def fake_tensor(graph: Graph, tensor: torch.Tensor) -> torch.Tensor:
    return _fake_mode_of(graph).from_tensor(tensor, static_shapes=True)


def traced(graph: Graph, function: Callable[..., Any], values: Sequence[Any]) -> GraphModule:
    """The graph of ``function`` on values of ``graph``'s nodes, with composite operators such as ``linear`` whole."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with fake_mode(graph), torch.no_grad(), torch.fx.traceback.preserve_node_meta():
        # Two nodes may have one value, and tracing would take them for one.
        distinct = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
        return make_fx(function, pre_dispatch=True, _allow_non_fake_inputs=True)(*distinct)


@contextlib.contextmanager
def with_shapes_from(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Have tracing get these composite operators' results from the functions, and not from taking them apart."""
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd

    def kernel(operator: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
        return (functions[operator] if isinstance(args[0], FakeTensor) else usual)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        # Dynamo traces the bodies of control flow, and would take sizes that it has seen change for dynamic.
        stack.enter_context(torch._dynamo.config.patch(allow_rnn=True, automatic_dynamic_shapes=False))
        for operator in functions:
            usual = operator.py_kernels.get(keys[0]) or functools.partial(operator._op_dk, keys[0])
            own = dict.fromkeys(keys, functools.partial(kernel, operator, usual))
            stack.enter_context(replaced(operator, "py_kernels", operator.py_kernels | own))
            stack.enter_context(replaced(operator, "_dispatch_cache", {}))
        yield


def intercepting_operators(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> TorchDispatchMode:
    """Inside this context, each operator that eager code reaches goes through ``call(operator, args, kwargs)``."""

    class Intercepting(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {}) if is_aten_dialect(func) else func(*args, **(kwargs or {}))

    return Intercepting()


def depends_on_values(value: Any) -> bool:
    """Whether a node's value is, or has a size that is, a number read from a tensor."""
    return isinstance(value, torch.Tensor | torch.SymInt) and bool(free_unbacked_symbols(value))


def size_expression(size: torch.SymInt) -> Any:
    return size.node.expr


def size_hint(size: torch.SymInt) -> Any:
    return size.node.hint


def size_range(size: int | torch.SymInt) -> tuple[int, int | None]:
    """Its lowest value, and its highest if it has one."""
    if isinstance(size, int):
        return size, size
    environment: Any = size.node.shape_env
    ends = environment.bound_sympy(size.node.expr)
    return int(ends.lower) if ends.lower.is_Integer else 0, int(ends.upper) if ends.upper.is_Integer else None


def typical_size(size: int | torch.SymInt) -> int:
    """The example's. A number that is read from a tensor counts as 3, since tracing takes 0 and 1 for constants."""
    if isinstance(size, int):
        return size
    environment: Any = size.node.shape_env
    ranges = {symbol: environment.var_to_range[symbol] for symbol in free_unbacked_symbols(size)}
    chosen = size.node.expr.xreplace({symbol: max(min(3, ends.upper), ends.lower) for symbol, ends in ranges.items()})
    return int(chosen if isinstance(chosen, int) else chosen.xreplace(environment.backed_var_to_val))


def translated_size(size: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    """A size of one tracing in the terms of another, given sizes that stand for each other."""
    import sympy
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if isinstance(size, int):
        return size
    known = {size_expression(old): new for old, new in pairs if isinstance(old, torch.SymInt)}
    names = {expression: sympy.Dummy(integer=True) for expression in known}
    values = {names[expression]: new for expression, new in known.items()}
    return sympy_interp(PythonReferenceAnalysis, values, size_expression(size).xreplace(names))


def guards(size: torch.SymInt) -> list[Any]:
    """What tracing assumed about sizes, as sympy conditions. ExecuTorch checks none of them."""
    environment: Any = size.node.shape_env
    deferred = [item for items in environment.deferred_runtime_asserts.values() for item in items]
    return [environment.replace(guard.expr) for guard in (*environment.guards, *deferred)]


def is_always_true(guard: Any, ranges: dict[Any, tuple[int, int]]) -> bool:
    """Whether interval arithmetic proves it, with each symbol anywhere from its lowest to its highest value."""
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    with contextlib.suppress(KeyError, NotImplementedError):  # A function for which torch has no bounds.
        return bool(bound_sympy(guard, {symbol: ValueRanges(*ends) for symbol, ends in ranges.items()}).lower)
    return False


def buffer_slots(module: torch.nn.Module) -> dict[str, bool]:
    """The module's own buffers, each with whether it holds a tensor. ``named_buffers`` leaves out the others."""
    return {name: value is not None for name, value in module._buffers.items()}


def dim_hint(dim: Any) -> str | None:
    """``AUTO``, ``DYNAMIC`` or ``STATIC`` for ``Dim.AUTO`` and its like, and None for a named Dim."""
    return dim.type.name if isinstance(dim, type(torch.export.Dim.AUTO)) else None


def violated_constraint(errors: Sequence[BaseException]) -> str | None:
    """Why tracing refused the dynamic shapes, if that is what an error and its causes say."""
    if not any("Constraints violated" in str(e) or "ConstraintViolation" in type(e).__name__ for e in errors):
        return None
    return (re.findall(r"^\s*- (.*)", str(errors[0]), re.MULTILINE) or [str(errors[0])])[0]


def needed_value(error: BaseException) -> str | None:
    """If tracing failed for want of a tensor's values, what it needed: a ``count``, a ``condition`` or a ``number``."""
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    text = str(error)
    if isinstance(error, DataDependentOutputException):
        return "condition"
    if not isinstance(error, GuardOnDataDependentSymNode) and "data-dependent" not in text.lower():
        return None
    if re.search(r"Size-like symbols: u[0-9]", text):
        return "count"
    return "number" if "Could not extract specialized integer" in text or "zuf" in text else "condition"


def is_of_numpy(error: BaseException) -> bool:
    return ".numpy() is not supported" in str(error) or "Can't call numpy()" in str(error)


def place_that_fixed(program: ExportedProgram) -> tuple[str, int] | None:
    """The file and line at which tracing first took a dynamic size for a constant."""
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


@contextlib.contextmanager
def with_global(module: ModuleType, name: str, value: object) -> Iterator[None]:
    """For the code of that module, a built-in function is another."""
    setattr(module, name, value)
    try:
        yield
    finally:
        vars(module).pop(name, None)


def without_printing_graphs() -> contextlib.AbstractContextManager[None]:
    """When tracing fails for want of a value, torch prints all of the graph so far."""
    return with_global(importlib.import_module("torch.export._trace"), "print", lambda *args, **kwargs: None)


def box_coder() -> type | None:
    """That of torchvision's detectors, if they are in use."""
    return getattr(sys.modules.get("torchvision.models.detection._utils"), "BoxCoder", None)


def recording_innermost_lines() -> contextlib.AbstractContextManager[None]:
    """A node's stack has only the functions named ``forward``. Add the innermost line outside the libraries."""
    from torch.fx.proxy import TracerBase

    usual = TracerBase._filter_traceback_frames
    modules = filter(None, map(sys.modules.get, ("torch", "torchvision.ops", "etx", "etx_builtins")))
    skipped = ("<", *(module.__path__[0] + os.sep for module in modules))

    def frames(self: Any, stack: Any) -> Any:
        kept = usual(self, stack)
        last = next((frame for frame in reversed(stack) if not frame.filename.startswith(skipped)), None)
        return type(kept).from_list([*kept, last]) if last and last not in kept else kept

    return replaced(TracerBase, "_filter_traceback_frames", frames)


def missing_kernels(error: RuntimeError) -> list[str]:
    """The operators that have no kernel, if that is why ``to_executorch`` failed."""
    return sorted(re.findall(r"'([^']+)'", str(error))) if "Missing out variants" in str(error) else []


def runtime_error_number(error: RuntimeError) -> int | None:
    """The runtime's error code, which its bindings give only as text: in hexadecimal, after ``0x`` or ``0x:``."""
    found = re.search(r"(?:error|status):? 0x:?([0-9a-fA-F]+)", str(error))
    return int(found[1], 16) if found else None


def runtime_log_lines(text: str) -> list[str]:
    """Without those of the pool of threads, which logs that it finds no Arm processor, also where it says "Failed"."""
    return re.findall(r"^\[(?!cpuinfo|threadpool)[\w.]+:[0-9]+\] *(.+)", text, re.MULTILINE)


def kernel_names() -> list[str]:
    """``Runtime`` lists only those that were registered when it was first asked for."""
    from executorch.extension.pybindings.portable_lib import _get_operator_names

    return _get_operator_names()


def scalar_type(code: int) -> torch.dtype:
    from executorch.exir.scalar_type import ScalarType
    from executorch.exir.tensor import get_scalar_type

    return get_scalar_type(ScalarType(code))


def edge_config(config: Any, check_ir_validity: bool | None) -> Any:
    """A copy, because lowering writes to the configuration."""
    from executorch.exir import EdgeCompileConfig

    config = copy.copy(config) if config else EdgeCompileConfig()
    return config if check_ir_validity is None else dataclasses.replace(config, _check_ir_validity=check_ir_validity)


def edge_operator(namespace: str, name: str, overload: str = "default") -> Any:
    from executorch.exir.dialects._ops import ops

    return getattr(getattr(getattr(ops.edge, namespace), name), overload)


def use_threads(count: int) -> None:
    """For the whole process. It must have no method loaded, because that would keep the old pool."""
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(count)
    torch.set_num_threads(count)


def transform(program: ExportedProgram, executorch_pass: Any) -> ExportedProgram:
    from executorch.exir.program._program import _transform

    return _transform(program, executorch_pass)


def set_program(manager: Any, method: str, program: ExportedProgram) -> None:
    """``EdgeProgramManager.transform`` takes no pass that adds a constant."""
    manager._edge_programs[method] = program


def collect_named_data(manager: Any, program: ExportedProgram) -> None:
    """A manager gathers its partitions' weights when it is made, and ``program`` has got more partitions since."""
    from executorch.exir.program._program import collect_named_data_store_from_exported_program

    collect_named_data_store_from_exported_program(program, manager._named_data_store)


def with_program(manager: Any, program: ExportedProgram) -> Any:
    """A copy of an ``EdgeProgramManager`` of one method, around ``program``. It keeps the ETRecord."""
    result = copy.copy(manager)
    result._edge_programs = dict.fromkeys(manager.methods, program)
    return result


def keep_initial_value(placeholder: Node) -> None:
    """Without this mark, ExecuTorch saves only the shape of a buffer that the program writes to."""
    placeholder.meta["et_init_buffer"] = True


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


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


@contextlib.contextmanager
def tracing_any_size() -> Iterator[None]:
    """Mend what tracing says of two operators that meet sizes which depend on values.

    ``slice_copy`` must know on which side of a size its ends lie; ``slice`` need not, so that gives its shape.
    ``nonzero`` is said to give a transposed tensor, and the runtime's gives a plain one.
    """
    from torch._subclasses.fake_impls import op_implementations_dict as table

    aten, usual = torch.ops.aten, dict(table)

    def plain(target: Any, mode: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        if target is aten.slice.Tensor and not any(map(depends_on_values, (*args, *kwargs.values()))):
            return NotImplemented
        result = usual[target](mode, target, *args, **kwargs)
        with mode:
            return result.new_empty(result.shape)

    table[aten.slice_copy.Tensor] = functools.partial(plain, aten.slice.Tensor)
    table[aten.nonzero.default] = functools.partial(plain, aten.nonzero.default)
    try:
        yield
    finally:
        del table[aten.slice_copy.Tensor]
        table.update(usual)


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


def with_code_of(function: Any, other: Any) -> contextlib.AbstractContextManager[None]:
    """Under whichever name ``function`` has been imported, it does what ``other`` does, with its own globals."""
    return replaced(function, "__code__", other.__code__)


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


def without_folding_trained_norms() -> contextlib.AbstractContextManager[None]:
    """For any graph with a batch norm, ``convert_pt2e`` spends ten seconds on patterns that only training makes."""
    from torchao.quantization.pt2e import quantize_pt2e

    return replaced(quantize_pt2e, "_fold_conv_bn_qat", lambda module: module)


@contextlib.contextmanager
def listing_operators_once() -> Iterator[None]:
    """To list the composite operators, ``run_decompositions`` reads all of them again for each namespace.

    That is a third of a small export. Nothing is kept between lists: a backend may define an operator at any time.
    """
    from torch._export import utils
    from torch.export import decomp_utils, exported_program

    def collect() -> set[Any]:
        utils._materialize_cpp_cia_ops()
        with replaced(utils, "_materialize_cpp_cia_ops", lambda: None):
            return utils._collect_all_valid_cia_ops()

    name = "_collect_all_valid_cia_ops"
    with replaced(decomp_utils, name, collect), replaced(exported_program, name, collect):
        yield


def read_program(program: bytes) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(program)


def functional_variant(namespace: str, name: str, overload: str) -> tuple[Any, list[Any], bool] | None:
    """The overload that returns what this one writes to ``out``, the arguments to pass, and if it has several."""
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


@dataclasses.dataclass(frozen=True)
class SegmentLayout:
    """Each segment's offset from ``base`` and its size; which hold named data; where constants start in the first."""

    base: int
    segments: list[tuple[int, int]]
    named: set[int]
    constants: list[int]


def _tables(program: bytes | bytearray, field: int, kind: str, many: bool = True) -> list[Any]:
    """The tables in a field of the program, by its number. The generated ``Program`` cannot make nested ones."""
    package = "executorch.exir._serialize.generated.executorch_flatbuffer"
    root = importlib.import_module(f"{package}.Program").Program.GetRootAs(program)._tab
    slot = root.Offset(4 + 2 * field)
    if not slot:
        return []
    places = [root.Vector(slot) + 4 * index for index in range(root.VectorLen(slot))] if many else [root.Pos + slot]
    tables = [getattr(importlib.import_module(f"{package}.{kind}"), kind)() for _ in places]
    for table, place in zip(tables, places, strict=True):
        table.Init(program, root.Indirect(place))
    return tables


def segment_layout(program: bytes) -> SegmentLayout | None:
    """None unless the program has named data, and constants in its first segment."""
    from executorch.exir._serialize._program import _get_extended_header

    header, constants = _get_extended_header(program[:64]), _tables(program, 5, "SubsegmentOffsets", many=False)
    segments = [(item.Offset(), item.Size()) for item in _tables(program, 4, "DataSegment")]
    named = {item.SegmentIndex() for item in _tables(program, 7, "NamedData")}
    if not (header and constants and named) or constants[0].SegmentIndex() or segments[0][0] or 0 in named:
        return None
    offsets = list(map(constants[0].Offsets, range(constants[0].OffsetsLength())))
    return SegmentLayout(header.segment_base_offset, segments, named, offsets)


def move_segments(program: bytearray, offsets: Sequence[int]) -> None:
    """Write new offsets, and the new length, in place. A flatbuffer does not store an offset of 0, which stays 0."""
    from executorch.exir._serialize._program import _get_extended_header

    for table, offset in zip((item._tab for item in _tables(program, 4, "DataSegment")), offsets, strict=True):
        if field := table.Offset(4):
            struct.pack_into("<Q", program, table.Pos + field, offset)
    header = _get_extended_header(bytes(program[:64]))
    header.segment_data_size = len(program) - header.segment_base_offset
    program[8 : 8 + len(header.to_bytes())] = header.to_bytes()


@contextlib.contextmanager
def eager_kernel(namespace: str, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """``function`` in the place of an operator's own kernel, also if the operator is yet to be defined."""
    with torch.library._scoped_library(namespace, "IMPL") as library:
        library.impl(name, function, "CPU")
        yield


def is_plain_fake(value: Any) -> bool:
    """Whether a node's value is a tensor, and not a subclass that tracing has yet to take apart."""
    return type(value) is FakeTensor


def to_edge(programs: dict[str, ExportedProgram], partitioners: Sequence[Any], config: Any) -> tuple[Any, Any]:
    """The first step of ``to_edge_transform_and_lower``: its manager, and a verifier that takes all of its methods."""
    from executorch.exir.program._program import _gen_edge_manager_for_partitioners
    from executorch.exir.verification.verifier import EXIREdgeDialectVerifier

    manager = _gen_edge_manager_for_partitioners(dict.fromkeys(programs, partitioners), programs, config, None)
    return manager, EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)


def lift_constant_tensors(program: ExportedProgram) -> None:
    """The step of ``to_edge_transform_and_lower`` between its passes and its partitioners."""
    from executorch.exir.program._program import lift_constant_tensor_pass

    lift_constant_tensor_pass(program)


def _sizes(value: Any) -> Any:
    return (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def remembering_affine_shapes() -> Iterator[None]:
    """To learn the shape of a result, tracing runs the Python body of torchao's operators: a dozen others each time."""
    from torch._inductor.decomposition import decompositions
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    known: dict[Any, Any] = {}

    def call(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if type(args[0]) is not FakeTensor or get_proxy_mode() or depends_on_values(args[0]):
            return body(*args, **kwargs)
        key = body, args[0].fake_mode, repr((list(map(_sizes, args)), kwargs))
        if key not in known:
            known[key] = body(*args, **kwargs)
        return map_tensors(lambda x: args[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype), known[key])

    with torch.library._scoped_library("torchao", "IMPL") as library:
        for name in ("choose_qparams_affine", "quantize_affine", "dequantize_affine"):
            body = decompositions[getattr(torch.ops.torchao, name).default]
            library.impl(name, functools.partial(call, body), "CompositeImplicitAutograd", allow_override=True)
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
        given, traced = (re.sub(r"\bu[0-9]+", "u", repr(list(map(_sizes, values)))) for values in (args, taken))
        if not is_known or given != traced:
            return usual(mode, partition, *args)
        with mode:
            return [torch.empty_strided(item.shape, item.stride(), dtype=item.dtype) for item in results]

    table[FakeTensorMode] = call
    try:
        yield
    finally:
        table[FakeTensorMode] = usual
