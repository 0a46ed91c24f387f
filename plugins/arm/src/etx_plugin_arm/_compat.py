"""Every private ExecuTorch or torch name that this plugin uses. ``test_arm_compat.py`` fails when one moves."""

from __future__ import annotations

import contextlib
import copy
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.backends.arm import _passes, arm_vela
from executorch.backends.arm._passes import arm_pass_manager
from executorch.backends.arm._passes.insert_table_ops import TableOps
from executorch.backends.arm.common.annotation_meta import ArmAnnotationInfo
from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
from executorch.backends.arm.vgf.backend import VgfBackend
from executorch.backends.transforms.utils import create_constant_placeholder
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from etx.graph import is_tensor, stays_on_cpu
from etx_plugin_arm.arithmetic.integer import Quantization

real_tensors = unset_fake_temporarily
EDGE_CAST = ops.edge.dim_order_ops._to_dim_order_copy.default
FOLD_CONVERSIONS = _passes.FoldAndAnnotateQParamsPass

# Where each of our passes goes in Arm's pipeline. The rescale pass cannot wait for Arm's own: before that one, a
# dequantize that has other users is decomposed into float arithmetic.
_BEFORE = {"arm/insert-rescale": _passes.DecomposeQuantNodesPass, "arm/insert-table": _passes.InsertTableOpsPass}
# These do not ask whether they may change a node.
_NARROWING = (
    _passes.ConvertInt64ConstOpsToInt32Pass,
    _passes.ConvertInt64OutputOpsToInt32Pass,
    _passes.InsertInt32CastsAfterInt64PlaceholdersPass,
)


class _Inserted(_passes.ArmPass):
    _passes_required_after: ClassVar[set[type]] = set()

    def __init__(self, run: Callable[[ExportedProgram, Sequence[str]], ExportedProgram], name: str) -> None:
        super().__init__()
        self._run, self._name = run, name
        # Arm's manager sets this to the live program, except in a branch or a loop, where its own passes remain.
        self.exported_program: ExportedProgram | None = None

    def call(self, graph_module: GraphModule) -> PassResult:
        if self.exported_program is None:
            return PassResult(graph_module, False)
        return PassResult(self._run(self.exported_program, [self._name]).graph_module, True)


@contextlib.contextmanager
def passes_inserted(run: Callable[..., ExportedProgram], names: Sequence[str]) -> Iterator[None]:
    """Have Arm's pipeline call ``run(program, [name])``. Its registry is process-wide, and is put back.

    Any other delegate pass that the user named runs before the tables are made.
    """
    registry = arm_pass_manager._registered_pass_insertions
    before = dict(registry)
    registry.update({key: copy.copy(value) for key, value in before.items()})
    try:
        for insertions in registry.values():
            insertions.before_passes = list(insertions.before_passes)
        for name in sorted(names, key=lambda name: name in _BEFORE):
            target = _BEFORE.get(name, _passes.InsertTableOpsPass)
            arm_pass_manager.register_pass_insertions_before(target, [_Inserted(run, name)])
        yield
    finally:
        registry.clear()
        registry.update(before)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def sparing_exact_nodes(model: GraphModule) -> Iterator[None]:
    """Before it annotates, Arm's quantizer narrows each int64 to 32 bits, and takes remainders apart into floats."""
    kept = list(filter(stays_on_cpu, model.graph.nodes))
    usual = _passes.ArmPass.allowed_to_transform

    def is_allowed(self: Any, meta: Any) -> bool:
        return usual(self, meta) and not stays_on_cpu(types.SimpleNamespace(meta=getattr(meta, "data", meta)))  # type: ignore[arg-type]

    values = [item.meta["val"] for node in kept for item in (node, *node.all_input_nodes) if is_tensor(item)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(_passes.ArmPass, "allowed_to_transform", is_allowed))
        for narrowing in _NARROWING if any(value.dtype == torch.int64 for value in values) else ():
            stack.enter_context(_replaced(narrowing, "call", lambda _, module: PassResult(module, False)))
        yield


def vela_replaced(compile_tosa: Callable[[bytes], Any]) -> contextlib.AbstractContextManager[None]:
    """ExecuTorch splits Vela's arguments at spaces, paths included, and keeps none of its figures."""
    return _replaced(EthosUBackend, "_compile_tosa_flatbuffer", staticmethod(lambda tosa, _: compile_tosa(bytes(tosa))))


def packed_for_the_runtime(npz: bytes) -> Any:
    """Vela's output in the form that the Ethos-U runtime reads: ExecuTorch's packing, without its call of Vela."""
    with tempfile.TemporaryDirectory(prefix="etx-vela-") as folder:
        (Path(folder) / "output").mkdir()
        (Path(folder) / "output" / "out_vela.npz").write_bytes(npz)
        with _replaced(arm_vela, "vela", types.SimpleNamespace(main=lambda arguments: 0)):
            return arm_vela.vela_compile(b"", [], intermediate_path=folder)


def converter_observed(record: Callable[[bytes, bytes], None]) -> contextlib.AbstractContextManager[None]:
    """Call ``record(tosa, vgf)`` for each partition."""
    original = VgfBackend._compile_tosa_flatbuffer

    def convert(tosa: bytes, *arguments: Any) -> bytes:
        payload = original(tosa, *arguments)
        record(bytes(tosa), payload)
        return payload

    return _replaced(VgfBackend, "_compile_tosa_flatbuffer", staticmethod(convert))


def annotate_like_an_activation(quantizer: Any, operator: Any) -> None:
    """Call it before any configuration is set: each keeps the matcher that it finds."""
    matcher = quantizer.quantizer.pattern_matcher
    quantizer.quantizer.pattern_matcher = type(matcher)({**matcher.support_dict, (operator,): None})


def mark_as_float(node: Node) -> None:
    """Arm's partitioner goes by a mark that its quantizer left, and would take a float ``cat`` for one of integers."""
    custom = node.meta.get("custom", {})
    if ArmAnnotationInfo.CUSTOM_META_KEY in custom:
        node.meta["custom"] = {**custom, ArmAnnotationInfo.CUSTOM_META_KEY: ArmAnnotationInfo(quantized=False)}


def is_marked_quantized(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(ArmAnnotationInfo.CUSTOM_META_KEY, {}).get("quantized"))


def mark_as_quantized(node: Node) -> None:
    """The passes for Cortex-M take the conversions off a node with this mark, whether or not they have a kernel."""
    custom = node.meta.get("custom", {})
    node.meta["custom"] = {**custom, ArmAnnotationInfo.CUSTOM_META_KEY: ArmAnnotationInfo(quantized=True)}


def load_cortex_m_operators() -> None:
    """Their Python forms. Those call PyTorch's convolution of integers, which takes no dilation."""
    import executorch.backends.cortex_m.passes  # noqa: F401 (the operators alone would import in a circle)
    from executorch.backends.cortex_m.ops import operators

    def conv2d(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, **settings: Any
    ) -> torch.Tensor:
        return torch.conv2d(x.double(), weight.double(), bias if bias is None else bias.double(), **settings).to(
            x.dtype
        )

    operators.F = types.SimpleNamespace(**vars(torch.nn.functional) | {"conv2d": conv2d})


def has_helium(target: Any) -> bool:
    from executorch.backends.cortex_m.library import cmsis_nn

    return bool(target.backend == cmsis_nn.Backend.MVE)


def scratch_sizes(kernel: Node, target: Any) -> list[int]:
    """The bytes that CMSIS-NN asks for, for each of the kernel's last arguments."""
    from executorch.backends.cortex_m.passes.scratch_buffer_sizes import required_cmsis_nn_buffer_sizes

    return list(required_cmsis_nn_buffer_sizes(kernel, target.backend))


def resize_allocation(buffer: Any, size: int) -> None:
    buffer.args = (((size,), torch.uint8),)
    buffer.meta["val"] = torch.empty(size, dtype=torch.uint8, device="meta")


def axes_of_padding(x: Node) -> list[int]:
    """The axis that each of the four numbers of ``cortex_m::pad`` is for, counted from the end."""
    from executorch.backends.cortex_m.passes.aten_to_cortex_m_pass import to_physical_order

    return list(to_physical_order([-4, -3, -2, -1], x.meta["val"]))


def configure_nodes(quantizer: Any, find: Callable[[GraphModule], Iterator[Node]], config: Any) -> None:
    finder = type("Finder", (NodeFinder,), {"find_nodes": lambda _, model: find(model)})()
    with warnings.catch_warnings(action="ignore"):  # That the call is experimental.
        quantizer.set_node_finder(config, finder)


def table_function(program: ExportedProgram, node: Node) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What the node computes, if Arm's pipeline has kept it whole for a table."""
    known = TableOps(program)
    # In 1.6.0, Arm's pass also checks that the logarithm in a decomposed power keeps a positive input.
    is_guarded = any("positive_lower_bound" in str(key).lower() for key in (*node.meta, *node.meta.get("custom", {})))
    return known[node] if node.op == "call_function" and node in known and not is_guarded else None


def folded_quantization(node: Node) -> tuple[Quantization, Quantization] | None:
    """That of the node's input and output, once Arm's pipeline has folded the conversions into it."""
    sides = [list(node.meta.get(key, {}).values()) for key in ("input_qparams", "output_qparams")]
    if not all(sides) or any(side[0].per_channel for side in sides):
        return None
    source, result = (
        Quantization(first.scale, first.zp, first.qmin, first.qmax, str(first.dtype).removeprefix("torch."))
        for first, *_ in sides
    )
    return source, result


def gives_int8(node: Node) -> bool:
    """Whatever its traced type, once the conversions are folded into it."""
    return any(item.dtype == torch.int8 for item in node.meta.get("output_qparams", {}).values())


def add_constant(program: ExportedProgram, name: str, value: torch.Tensor) -> Node:
    """Arm's later passes know a constant by a name that starts with ``b_``."""
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        return create_constant_placeholder(program, program.graph, name, InputKind.BUFFER, value, True)
