"""This module holds the private names of ExecuTorch and torch that this plugin uses, and its patches of them."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import torch
from executorch.backends.arm import _passes, arm_vela
from executorch.backends.arm._passes.insert_table_ops import TableOps
from executorch.backends.arm.common.annotation_meta import ArmAnnotationInfo
from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
from executorch.backends.arm.vgf import model_converter
from executorch.backends.arm.vgf.backend import VgfBackend
from executorch.backends.transforms.utils import create_constant_placeholder
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

import etx
from etx.graph import is_tensor, stays_on_cpu
from etx_plugin_arm.arithmetic.integer import Quantization

real_tensors = unset_fake_temporarily
edge, backend = ops.edge, ops.backend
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


def passes_inserted(run: Callable[..., ExportedProgram], names: Sequence[str]) -> AbstractContextManager[None]:
    """Have Arm's pipeline call ``run(program, [name])`` for each name.

    A delegate pass that is not this plugin's runs before the tables are made.
    """
    inserted = {name: _Inserted(run, name) for name in sorted(names, key=lambda name: name in _BEFORE)}

    def configure(original: Any, manager: Any, program: ExportedProgram) -> None:
        original(manager, program)
        for name, item in inserted.items():
            manager.insert_passes_before(_BEFORE.get(name, _passes.InsertTableOpsPass), [item])

    return etx.patch(_passes.ArmPassManager, "_configure_pass_insertions", configure)


@contextlib.contextmanager
def sparing_exact_nodes(model: GraphModule) -> Iterator[None]:
    """Keep Arm's quantizer from changing the nodes that stay on the CPU.

    Before it annotates, it narrows each int64 to 32 bits, and decomposes remainders into float arithmetic.
    """
    kept = list(filter(stays_on_cpu, model.graph.nodes))

    def is_allowed(original: Any, arm_pass: Any, meta: Any) -> bool:
        node: Any = types.SimpleNamespace(meta=getattr(meta, "data", meta))
        return original(arm_pass, meta) and not stays_on_cpu(node)

    values = [item.meta["val"] for node in kept for item in (node, *node.all_input_nodes) if is_tensor(item)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(etx.patch(_passes.ArmPass, "allowed_to_transform", is_allowed))
        for narrowing in _NARROWING if any(value.dtype == torch.int64 for value in values) else ():
            stack.enter_context(etx.patch(narrowing, "call", lambda _, _pass, module: PassResult(module, False)))
        yield


def vela_replaced(compile_tosa: Callable[[bytes], Any]) -> AbstractContextManager[None]:
    """Compile with ``compile_tosa``. ExecuTorch splits Vela's paths at spaces, and keeps none of its figures."""
    return etx.patch(EthosUBackend, "_compile_tosa_flatbuffer", lambda _, tosa, _spec: compile_tosa(bytes(tosa)))


def packed_for_the_runtime(npz: bytes) -> Any:
    """Pack Vela's output for the Ethos-U runtime. This runs ExecuTorch's packing without its call of Vela."""
    with tempfile.TemporaryDirectory(prefix="etx-vela-") as folder:
        (Path(folder) / "output").mkdir()
        (Path(folder) / "output" / "out_vela.npz").write_bytes(npz)
        with etx.patch(arm_vela.vela, "main", lambda *_: 0):
            return arm_vela.vela_compile(b"", [], intermediate_path=folder)


def converter_at(path: str | None) -> AbstractContextManager[None]:
    """Have ExecuTorch use the VGF converter at ``path``, which is the one that the recipe's check has started."""
    return etx.patch(model_converter, "find_model_converter_binary", lambda find: path or find())


def converter_observed(record: Callable[[bytes, bytes], None]) -> AbstractContextManager[None]:
    """Call ``record(tosa, vgf)`` for each partition."""

    def convert(original: Any, tosa: bytes, *arguments: Any) -> bytes:
        payload = original(tosa, *arguments)
        record(bytes(tosa), payload)
        return payload

    return etx.patch(VgfBackend, "_compile_tosa_flatbuffer", convert)


def forget_custom_operator(partitioner: Any, operator: Any) -> None:
    """Undo ``register_custom_partition_op``. The partitioner takes a registered operator whatever its checks say."""
    partitioner._custom_partition_ops.remove(operator)


def annotate_like_an_activation(quantizer: Any, operator: Any) -> None:
    """Have the quantizer annotate ``operator``. Call this first: each configuration keeps the matcher it finds."""
    matcher = quantizer.quantizer.pattern_matcher
    quantizer.quantizer.pattern_matcher = type(matcher)({**matcher.support_dict, (operator,): None})


def mark_as_float(node: Node) -> None:
    """Mark a node as not quantized. Arm's partitioner goes by the quantizer's mark, even on a float ``cat``."""
    custom = node.meta.get("custom", {})
    if ArmAnnotationInfo.CUSTOM_META_KEY in custom:
        node.meta["custom"] = {**custom, ArmAnnotationInfo.CUSTOM_META_KEY: ArmAnnotationInfo(quantized=False)}


def is_marked_quantized(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(ArmAnnotationInfo.CUSTOM_META_KEY, {}).get("quantized"))


def mark_as_quantized(node: Node) -> None:
    """Mark a node as quantized. The Cortex-M passes then fold its conversions, even if they have no kernel for it."""
    custom = node.meta.get("custom", {})
    node.meta["custom"] = {**custom, ArmAnnotationInfo.CUSTOM_META_KEY: ArmAnnotationInfo(quantized=True)}


def load_cortex_m_operators() -> None:
    """Define the Python forms of the Cortex-M operators. Run them inside ``dilating_integers``."""
    import executorch.backends.cortex_m.passes  # noqa: F401 (the operators alone would import in a circle)
    from executorch.backends.cortex_m.ops import operators  # noqa: F401


def dilating_integers() -> AbstractContextManager[None]:
    """Let PyTorch's convolution of integers take a dilation, which the Cortex-M operators' Python forms need."""

    def conv2d(
        original: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if x.is_floating_point():
            return original(x, weight, bias, *args, **kwargs)
        return original(x.double(), weight.double(), bias if bias is None else bias.double(), *args, **kwargs).to(
            x.dtype
        )

    return etx.patch(torch.nn.functional, "conv2d", conv2d)


def has_helium(target: Any) -> bool:
    from executorch.backends.cortex_m.library import cmsis_nn

    return bool(target.backend == cmsis_nn.Backend.MVE)


def scratch_sizes(kernel: Node, target: Any) -> list[int]:
    """Return the bytes of scratch memory that CMSIS-NN asks for, for each of the kernel's last arguments."""
    from executorch.backends.cortex_m.passes.scratch_buffer_sizes import required_cmsis_nn_buffer_sizes

    return list(required_cmsis_nn_buffer_sizes(kernel, target.backend))


def resize_allocation(buffer: Any, size: int) -> None:
    buffer.args = (((size,), torch.uint8),)
    buffer.meta["val"] = torch.empty(size, dtype=torch.uint8, device="meta")


def axes_of_padding(x: Node) -> list[int]:
    """Return the axis, counted from the end, that each of the four numbers of ``cortex_m::pad`` is for."""
    from executorch.backends.cortex_m.passes.aten_to_cortex_m_pass import to_physical_order

    return list(to_physical_order([-4, -3, -2, -1], x.meta["val"]))


def configure_nodes(quantizer: Any, find: Callable[[GraphModule], Iterator[Node]], config: Any) -> None:
    finder = type("Finder", (NodeFinder,), {"find_nodes": lambda _, model: find(model)})()
    inspect.unwrap(type(quantizer).set_node_finder)(quantizer, config, finder)  # Its wrapper only warns.


def table_function(program: ExportedProgram, node: Node) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Return the function that the node computes, if Arm's pipeline has kept it whole for a table."""
    known = TableOps(program)
    # In 1.6.0, Arm's pass also checks that the logarithm in a decomposed power keeps a positive input.
    is_guarded = any("positive_lower_bound" in str(key).lower() for key in (*node.meta, *node.meta.get("custom", {})))
    return known[node] if node.op == "call_function" and node in known and not is_guarded else None


def folded_quantization(node: Node) -> tuple[Quantization, Quantization] | None:
    """Return the quantization of the node's input and output, once Arm's pipeline has folded the conversions in."""
    sides = [list(node.meta.get(key, {}).values()) for key in ("input_qparams", "output_qparams")]
    if not all(sides) or any(side[0].per_channel for side in sides):
        return None
    source, result = (
        Quantization(first.scale, first.zp, first.qmin, first.qmax, str(first.dtype).removeprefix("torch."))
        for first, *_ in sides
    )
    return source, result


def gives_int8(node: Node) -> bool:
    """Return whether the node gives int8 once the conversions are folded into it, whatever its traced type."""
    return any(item.dtype == torch.int8 for item in node.meta.get("output_qparams", {}).values())


def add_constant(program: ExportedProgram, name: str, value: torch.Tensor) -> Node:
    """Add a constant to the program. Arm's later passes recognize it only if its name starts with ``b_``."""
    with program.graph.inserting_before(next(iter(program.graph.nodes))):
        return create_constant_placeholder(program, program.graph, name, InputKind.BUFFER, value, True)
