"""``xnnpack/views``: every change of shape as the one kind of view that XNNPACK takes.

That is a view whose sizes are numbers, but for one that may be inferred. Under dynamic shapes, PyTorch writes each
size as an expression, and every such view would cut the partition in two.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    fold_constants,
    get_mark,
    is_tensor,
    make_pass,
    same_shape,
    same_size,
    shape,
)
from etx_plugin_xnnpack import _compat

edge = _compat.edge
# Equal nodes with this mark are merged.
SAME_IN_EACH_LAYER = "xnnpack/same-in-each-layer"
_VIEW = edge.view_copy.default
# With as many elements as their argument, these are views.
_RESHAPES = (
    *(_VIEW, edge.unsqueeze_copy.default, edge.squeeze_copy.dim, edge.squeeze_copy.dims, edge.select_copy.int),
    *(edge.expand_copy.default, edge.alias_copy.default, edge.slice_copy.Tensor),
    *(edge.clone.default, _compat.EDGE_CLONE),
)


def _as_views(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if node.target not in _RESHAPES or not _keeps_elements(node) or _requantizes(node):
            continue
        source: Any = node.args[0]
        if source.target == edge.slice_copy.Tensor and len(source.all_input_nodes) > 1 and node.target == _VIEW:
            continue  # That slice is the CPU's, where a view is free. XNNPACK would copy it.
        if source.target == _VIEW and not _requantizes(node, source):
            source = source.args[0]
        sizes = [size if isinstance(size, int) else -1 for size in shape(node)]
        if same_shape(shape(source), shape(node)) and not _is_conversion(source):
            editor.replace(node, source)
        elif sizes and sizes.count(-1) <= 1 and 0 not in sizes and (node.target, *node.args) != (_VIEW, source, sizes):
            editor.replace(node, Builder(node)(_VIEW, source, sizes))


def _share_between_layers(editor: Editor) -> None:
    """Compute the marked nodes, and the sizes that they and the views take, only once."""
    first: dict[Any, Node] = {}
    if not any(get_mark(node, SAME_IN_EACH_LAYER) for node in editor.graph.nodes):
        return
    for node in list(editor.graph.nodes):
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        if node.op == "call_function" and (is_size or get_mark(node, SAME_IN_EACH_LAYER)):
            key = str(node.meta["val"]) if is_size else (node.target, repr((node.args, node.kwargs)))
            if (same := first.setdefault(key, node)) is not node:
                editor.replace(node, same)


# Lowering has added casts of scalars, which are folded first.
run = make_pass(fold_constants, _share_between_layers, _as_views, functional=False)


def _keeps_elements(node: Node) -> bool:
    values = [other.meta["val"] for other in (node, node.all_input_nodes[0]) if is_tensor(other)]
    return (
        len(values) == 2 and all(v.is_contiguous() for v in values) and same_size(values[0].numel(), values[1].numel())
    )


def _is_conversion(node: Any) -> bool:
    return "quantize" in getattr(node.target, "__name__", "")


def _requantizes(node: Node, first: Node | None = None) -> bool:
    """XNNPACK would take a view between two conversions as one of integers, which cannot change their scale."""
    source: Any = (first or node).args[0]
    return _is_conversion(source) and any(_is_conversion(u) and u.args[1:] != source.args[1:] for u in node.users)
