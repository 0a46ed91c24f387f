"""Give one dimension to a tensor that has none, where an operator takes a dimension. Many kernels crash otherwise."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph.nodes import is_tensor, packet_name, shape
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall

aten = torch.ops.aten
_NAMES = (
    "sum nansum mean nanmean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp "
    "norm linalg_vector_norm count_nonzero softmax log_softmax cumsum cumprod cummax cummin logcumsumexp "
    "sort argsort msort topk kthvalue median nanmedian mode quantile nanquantile unfold unfold_copy flip roll "
    "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce"
)
_MOVES = ("permute", "permute_copy", "transpose", "transpose_copy")


def _has_no_dimensions(node: Node) -> bool:
    is_binary = packet_name(node) in ("max", "min") and len(node.all_input_nodes) > 1
    return is_tensor(node.args[0]) and not shape(node.all_input_nodes[0]) and not is_binary


def _rewrite(call: CapturedCall) -> Any:
    node = call.node
    if packet_name(node) in _MOVES:
        return call.trace(torch.clone, node.args[0])
    # The value of ``index_fill``, and the ``q`` of a quantile, mean something else with a dimension.
    count = {"index_fill": 3, "quantile": 1, "nanquantile": 1}.get(packet_name(node), len(node.args))

    def with_one(*args: Any) -> Any:
        first = torch_compat.map_tensors(lambda x: x if x.dim() else x.reshape(1), args[:count])
        results = node.target(*first, *args[count:], **node.kwargs)  # type: ignore[operator]
        if torch.is_tensor(results):
            return results.reshape(shape(node))
        return [result.reshape(old.shape) for result, old in zip(results, node.meta["val"], strict=True)]

    return call.trace(with_one, *node.args)


_PACKETS = [getattr(aten, name) for name in (*_NAMES.split(), *_MOVES)]
REWRITE = CaptureRewrite(
    [f"{packet}.{overload}" for packet in _PACKETS for overload in packet.overloads()],
    _rewrite,
    where=_has_no_dimensions,
)
