"""Every private torch or ExecuTorch name that this plugin uses. ``test_xnnpack_compat.py`` fails when one moves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack._passes.channels_last_tagged_reshape_pass import ChannelsLastTaggedReshapePass
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema
from executorch.backends.xnnpack.utils.quant_utils import is_dynamic_qdq
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Node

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


def _quantizes_for_convolution(node: Node, depth: int = 4) -> bool:
    name = getattr(node.target, "__name__", "")
    if depth == 4 and not ("choose_qparams" in name or (".quantize_" in name and is_dynamic_qdq(node))):
        return False
    return node.target == edge.convolution.default or (
        depth > 0
        and (depth == 4 or "quantize" in name or name == "getitem")
        and any(_quantizes_for_convolution(user, depth - 1) for user in node.users)
    )


def _present(program: Any) -> str:
    words: set[str] = set()
    for node in program.graph.nodes:
        words.update(node.meta.get("custom") or ())
        if node.op == "call_function":
            words.add(getattr(node.target, "__name__", ""))
        if node.target == edge.convolution.default:
            words.add(f"convolution{node.meta['val'].dim() - 2}d")
    return " ".join(words)


@contextlib.contextmanager
def lowering(merge: bool, skip_idle: bool = True) -> Iterator[None]:
    """Each of the backend's passes traces a partition again, and two trace their patterns before they look at it."""
    make, serialize = xnnpack_preprocess.XNNPACKPassManager, xnnpack_preprocess.serialize_xnnpack_binary

    def manager(program: Any, passes: Any = None) -> Any:
        result, present = make(program, passes), _present(program)
        result.passes = [
            (MergedLayouts if merge else Layouts) if item is ChannelsLastTaggedReshapePass else item
            for item in result.passes
            if not skip_idle or any(part in present for part in NEEDS.get(item.__name__, [""]))
        ]
        return result

    def merged(graph: Any, *arguments: Any) -> bytes:
        if merge:
            merge_transposes(graph)
        return serialize(graph, *arguments)

    xnnpack_preprocess.XNNPACKPassManager, xnnpack_preprocess.serialize_xnnpack_binary = manager, merged
    try:
        yield
    finally:
        xnnpack_preprocess.XNNPACKPassManager, xnnpack_preprocess.serialize_xnnpack_binary = make, serialize
