"""Rewrite indexing by a mask, or by the indices from a sort, a top-k or NMS, as ``index_select``.

That operator copies whole rows. All tensors that one mask selects from then also share one count, which is much faster
to trace.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import writes
from etx.graph.builder import Builder
from etx.graph.nodes import is_tensor, op_name, shape
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall
from etx_builtins.models import nms

aten = torch.ops.aten


def create_rewrite() -> CaptureRewrite:
    """Return the rewrite for one capture. It remembers the indices that it has computed for each mask."""
    return CaptureRewrite([aten.index.Tensor], functools.partial(_rewrite, {}), where=_is_selection)


def _rewrite(positions: dict[Node, Node], call: CapturedCall) -> Node:
    add, (source, (*skipped, index)) = Builder(call.node), list[Any](call.node.args)
    if index.meta["val"].dtype == torch.bool:
        # A region that was inlined later may come before the node for which the indices were computed.
        is_known = index in positions and positions[index] < call.node
        if not is_known or writes.may_change(index):
            positions[index] = add(aten.reshape.default, add(aten.nonzero.default, index), [-1])
        index = positions[index]
    if _may_be_empty(source, len(skipped)):
        new = add._unevaluated(aten.index.Tensor, (source, [*skipped, index]), {})
    else:
        new = add._unevaluated(aten.index_select.default, (source, len(skipped), index), {})
    new.meta["val"] = call.node.meta["val"]
    return new


def _may_be_empty(source: Any, axis: int) -> bool:
    """Tell whether the dimension may have size 0, which the runtime's ``index_select`` refuses."""
    return not torch_compat.size_range(shape(source)[axis])[0]


def _is_selection(node: Node) -> bool:
    *skipped, index = list[Any](node.args)[1]
    if any(skipped) or not is_tensor(index) or len(shape(index)) != 1:
        return False
    is_mask = index.meta["val"].dtype == torch.bool
    return torch_compat.depends_on_values(node.meta["val"]) and (
        is_mask or (_is_never_negative(index) and not _may_be_empty(node.args[0], len(skipped)))
    )


def _is_never_negative(node: Any) -> bool:
    """Tell whether the indices are known not to be negative, as ``index_select`` requires."""
    while node.target is aten.slice.Tensor:
        node = node.args[0]
    is_ranking = node.target is operator.getitem and op_name(node.args[0]).startswith(("aten.topk.", "aten.sort."))
    return node.meta["val"].dtype == torch.int64 and (op_name(node) in nms.NAMES or (is_ranking and node.args[1] == 1))
