"""Every private torch or ExecuTorch name that this plugin uses. ``test_xnnpack_compat.py`` fails when one moves."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack._passes.channels_last_tagged_reshape_pass import ChannelsLastTaggedReshapePass
from executorch.backends.xnnpack._passes.decompose_batch_norm import DecomposeBatchNorm
from executorch.backends.xnnpack._passes.fuse_activation_pass import FuseActivationPass
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema
from executorch.backends.xnnpack.utils.quant_utils import is_dynamic_qdq
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import GraphModule, Node

from etx.graph import arguments
from etx_plugin_xnnpack.layouts import merge_transposes

edge = exir_ops.edge.aten
EDGE_CLONE = exir_ops.edge.dim_order_ops._clone_dim_order.default

# The backend's own passes, each with parts of operators' names. Without one of those, it has nothing to do.
NEEDS = {
    "XNNPACKRemoveCloneOpsTransform": ("clone", "to_dim_order", "to_copy"),
    "DimOrderOpsRevertPass": ("dim_order",),
    "ConvertToUpsampleBilinear2d": ("index",),
    "ConvertToLinearPass": (".mm.", "addmm"),
    "PropagateCustomMetaPass": ("delegate_constant_tag",),
    "ConvertToSDPAPass": ("any",),
    "FuseBatchNormPass": ("batch_norm",),
    "DecomposeBatchNorm": ("batch_norm",),
    "FuseActivationPass": ("relu", "hardtanh"),
    "DecomposeConcatenate": ("cat",),
    "RemoveGetItemPass": ("max",),
    "InsertPadQDQPass": ("pad",),
    "Conv1dUnsqueezePass": ("convolution1d",),
    "PReLUReshapePass": ("prelu",),
    "RemoveRedundantCopyPass": ("to_dim_order", "to_copy", "clone", "_copy."),
}


def has_tanh_gelu() -> bool:
    return hasattr(xnnpack_graph_schema, "XNNApproxGelu")


class Layouts(ChannelsLastTaggedReshapePass):
    """ExecuTorch's choice of layouts, which in 1.5 converts the input of a dynamically quantized convolution at the
    start of the partition, however much lies between. Here it is converted where it is quantized."""

    def requires_nhwc_input(self, node: Node) -> bool:
        return super().requires_nhwc_input(node) or _quantizes_for_convolution(node)


class MergedLayouts(Layouts):
    """Each permute comes after the conversion from channels last, where the two can be merged."""

    def requires_nchw_inputs(self, node: Node) -> bool:
        return node.target == edge.permute_copy.default or super().requires_nchw_inputs(node)


class FusedClamps(FuseActivationPass):
    """ExecuTorch's pass lets the second of two clamps in a row take the place of the first."""

    def get_output_min_max_from_activation(self, activation_node: Node) -> Any:
        given = arguments(activation_node)
        low, high = given.get("min_val", 0.0), given.get("max_val", math.inf)
        earlier = self.get_fused_activation(activation_node.args[0])
        ends = [float(end) for end in vars(earlier).values()] if earlier else (-math.inf, math.inf)
        ends = [min(max(end, low), high) for end in ends]
        return xnnpack_graph_schema.OutputMinMax(*(f"{end:+}" if math.isinf(end) else end for end in ends))


class NormsInARow(DecomposeBatchNorm):
    """ExecuTorch's pass gives its convolution no value, and then asks for one if a second batch norm follows."""

    def decompose_node(self, node: Node, graph_module: GraphModule) -> None:
        value = node.all_input_nodes[0].meta["val"]
        super().decompose_node(node, graph_module)
        for other in graph_module.graph.nodes:
            if other.op == "call_function":
                other.meta.setdefault("val", value)  # The pass ends by tracing the graph again.


def _quantizes_for_convolution(node: Node, depth: int = 4) -> bool:
    name = getattr(node.target, "__name__", "")
    if depth == 4 and not ("choose_qparams" in name or (".quantize_" in name and is_dynamic_qdq(node))):
        return False
    return node.target == edge.convolution.default or (
        depth > 0
        and (depth == 4 or "quantize" in name or name == "getitem")
        and any(_quantizes_for_convolution(user, depth - 1) for user in node.users)
    )


def _has_any(program: Any, parts: Sequence[str]) -> bool:
    words: set[str] = set()
    for node in program.graph.nodes:
        words.update(node.meta.get("custom") or ())
        if node.op == "call_function":
            words.add(getattr(node.target, "__name__", ""))
        if node.target == edge.convolution.default:
            words.add(f"convolution{node.meta['val'].dim() - 2}d")
    return any(part in word for part in parts for word in words)


@contextlib.contextmanager
def lowering(merge: bool, finish: Callable[[Any, Any], None], skip_idle: bool = True) -> Iterator[None]:
    """Lower with our forms of the backend's passes, and ``finish`` each ``XNNGraph`` with its store of constants.

    Each pass traces a partition again, and two trace their patterns before they look at it, so idle ones are skipped.
    """
    names = ("XNNPACKPassManager", "NamedDataStore", "serialize_xnnpack_binary")
    usual_manager, usual_store, usual_serialize = originals = [getattr(xnnpack_preprocess, name) for name in names]
    ours = {
        ChannelsLastTaggedReshapePass: MergedLayouts if merge else Layouts,
        FuseActivationPass: FusedClamps,
        DecomposeBatchNorm: NormsInARow,
    }
    stores: list[Any] = []

    class Manager(usual_manager):  # type: ignore[valid-type,misc]
        def transform(self) -> Any:
            program = self.exported_program
            for item in self.passes:
                # Asked at its turn: an earlier pass may have made work for it.
                if not skip_idle or item.__name__ not in NEEDS or _has_any(program, NEEDS[item.__name__]):
                    program = usual_manager(program, [ours.get(item, item)]).transform()
            return program

    def store() -> Any:
        stores[:] = [usual_store()]
        return stores[0]

    def serialize(graph: Any, *arguments: Any) -> bytes:
        if merge:
            merge_transposes(graph)
        finish(graph, stores.pop())
        return usual_serialize(graph, *arguments)

    replacements: list[Any] = [Manager, store, serialize]
    vars(xnnpack_preprocess).update(zip(names, replacements, strict=True))
    try:
        yield
    finally:
        vars(xnnpack_preprocess).update(zip(names, originals, strict=True))
