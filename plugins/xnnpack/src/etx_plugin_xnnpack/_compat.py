"""Every private torch or ExecuTorch name that this plugin uses. ``test_xnnpack_compat.py`` fails when one moves."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from executorch.backends.xnnpack import _passes, xnnpack_preprocess
from executorch.backends.xnnpack.partition.config import xnnpack_config
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx.experimental.symbolic_shapes import statically_known_true

import etx

ATEN_CAST = torch.ops.aten._to_copy.default
edge = exir_ops.edge.aten
EDGE_CLONE = exir_ops.edge.dim_order_ops._clone_dim_order.default
EDGE_CAST = exir_ops.edge.dim_order_ops._to_dim_order_copy.default
EDGE_CONVERT = exir_ops.edge.prims.convert_element_type.default
EDGE_SOFTMAX = edge._softmax.default

# The backend's passes that ``workarounds.backend_passes`` mends.
ChannelsLastTaggedReshapePass: Any = _passes.ChannelsLastTaggedReshapePass
Conv1dUnsqueezePass: Any = _passes.Conv1dUnsqueezePass
DecomposeBatchNorm: Any = _passes.DecomposeBatchNorm
FuseActivationPass: Any = _passes.FuseActivationPass
InsertPadQDQPass: Any = _passes.InsertPadQDQPass
RemoveCloneOps: Any = _passes.XNNPACKRemoveCloneOpsTransform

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
    "DecomposeConcatenate": ("wide join",),
    "RemoveGetItemPass": ("max",),
    "InsertPadQDQPass": ("pad",),
    "Conv1dUnsqueezePass": ("convolution1d",),
    "PReLUReshapePass": ("prelu",),
    "ConstPropPass": ("no inputs",),
    "ChannelsLastTaggedReshapePass": ("channels last", "to_dim_order", "to_copy", "clone"),
    "RemoveRedundantCopyPass": ("to_dim_order", "to_copy", "clone"),
}


def has_tanh_gelu() -> bool:
    return hasattr(xnnpack_graph_schema, "XNNApproxGelu")


class DistinctOutputs(RemoveCloneOps):
    """ExecuTorch's pass drops the clone that keeps two outputs of a partition apart, and then refuses them."""

    def _is_input_output_copy(self, node: Any) -> bool:
        is_read_twice = all(any(user.op == "output" for user in item.users) for item in (node, node.args[0]))
        return is_read_twice or super()._is_input_output_copy(node)


def _is_strided(node: Any) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and not value.is_contiguous()


def _has_any(program: Any, parts: Sequence[str]) -> bool:
    words: set[str] = set()
    for node in program.graph.nodes:
        words.update(node.meta.get("custom") or ())
        if node.op == "call_function":
            words.add(getattr(node.target, "__name__", ""))
            words.update(["no inputs"] * (not node.all_input_nodes))
            words.update(["wide join"] * (node.target == edge.cat.default and len(node.args[0]) > 4))
        if node.target in ChannelsLastTaggedReshapePass.memory_sensitive_ops_nhwc or _is_strided(node):
            words.add("channels last")
        if node.target == edge.convolution.default:
            words.add(f"convolution{node.meta['val'].dim() - 2}d")
    return any(part in word for part in parts for word in words)


def _may_be_empty(has_free_unbacked_symbols: Callable[[Any], bool], value: Any) -> bool:
    """The partitioner refuses a size that is read from a tensor, as a cache's length is. It need only be over 0."""
    return has_free_unbacked_symbols(value) and not all(statically_known_true(size > 0) for size in value.shape)


@contextlib.contextmanager
def lowering(
    start: Callable[[Any], None], ours: Mapping[Any, Any], finish: Callable[[Any, Any], None]
) -> Iterator[None]:
    """``start`` each partition, lower it with ``ours`` for some passes and visitors, and ``finish`` its graph.

    Each pass traces a partition again, and two trace their patterns before they look at it, so idle ones are skipped.
    """
    stores: list[Any] = []

    def manager(original: Any, program: Any, *arguments: Any, **settings: Any) -> Any:
        def transform() -> Any:
            start(result := program)
            for item in original(program, *arguments, **settings).passes:
                # Asked at its turn: an earlier pass may have made work for it.
                if item.__name__ not in NEEDS or _has_any(result, NEEDS[item.__name__]):
                    result = original(result, [ours.get(item, item)]).transform()
            return result

        return types.SimpleNamespace(transform=transform)

    def store(original: Any) -> Any:
        stores[:] = [original()]
        return stores[0]

    def serialize(original: Any, graph: Any, *arguments: Any) -> bytes:
        finish(graph, stores.pop())
        return original(graph, *arguments)

    def visitors(original: Any, *arguments: Any) -> dict[str, Any]:
        found = original(*arguments)
        for name in (name for name in ours if isinstance(name, str)):
            # ExecuTorch's decorator leaves no name for a visitor's class, so ours gets it as its base here.
            bases = (ours[name], type(found[name])) if name in found else (ours[name],)
            found[name] = type("Visitor", bases, {})(*arguments)
        return found

    with (
        etx.patch(xnnpack_preprocess, "XNNPACKPassManager", manager),
        etx.patch(xnnpack_preprocess, "NamedDataStore", store),
        etx.patch(xnnpack_preprocess, "serialize_xnnpack_binary", serialize),
        etx.patch(xnnpack_preprocess, "get_node_visitors", visitors),
        etx.patch(xnnpack_config, "has_free_unbacked_symbols", _may_be_empty),
    ):
        yield
