"""Protect the few operators, such as ``as_strided``, whose result depends on a tensor's memory layout.

A rewrite keeps values, but it may change the strides of everything after it. So the views that lead to such an operator
are left alone, and their base tensor is copied to its old layout if any earlier node has changed.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.graph import writes
from etx.graph.builder import Builder
from etx.graph.nodes import calls, is_tensor, op_name, same_size
from etx.graph.programs import Snapshot

aten = torch.ops.aten
_READERS = (
    *("aten.as_strided", "aten._reshape_alias", "aten.sym_stride", "aten.sym_storage_offset"),
    *("aten.view.dtype", "aten.view_copy.dtype", "aten.view_as_complex"),
)


class LayoutGuard:
    """A guard finds the nodes that must not change. ``protected`` maps each to the operator that reads its layout."""

    def __init__(self, module: GraphModule) -> None:
        self.protected: dict[Node, str] = {}
        self._copies: dict[Node, Node] = {}
        for node in list(module.graph.nodes):
            if reader := _reader_in(module, node):
                self._protect_sources(node, reader)

    def _protect_sources(self, start: Node, reader: str) -> None:
        waiting = [start]
        while waiting:
            node = waiting.pop()
            for source in node.all_input_nodes:
                if source.op != "call_function" or source in self.protected or not _holds_tensors(source):
                    continue
                is_view = writes.aliased(source) is not None and not writes.written(source)
                if source.target is aten.clone.default and source.kwargs.get("memory_format"):
                    self.protected[source] = reader  # It sets its own layout.
                elif is_view or not _is_contiguous(source):
                    self.protected[source] = reader
                    waiting.append(source)
                else:
                    if source not in self._copies:
                        add = Builder(source.next)
                        self._copies[source] = add(aten.clone.default, source, memory_format=torch.contiguous_format)
                        self._copies[source].meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
                        self.protected[self._copies[source]] = reader
                    node.replace_input_with(source, self._copies[source])

    def has_added(self, node: Node) -> bool:
        return node in self._copies.values()

    def drop_needless_copies(self, before: Snapshot) -> None:
        """Remove each protective copy whose source the pass has not affected."""
        if not self._copies:
            return
        affected: set[Node] = set()
        for node in next(iter(self._copies)).graph.nodes:
            if before.has_changed(node) or not affected.isdisjoint(node.all_input_nodes):
                affected.add(node)
        for copy in self._copies.values():
            if copy.users and copy not in affected:
                copy.replace_all_uses_with(copy.all_input_nodes[0])
                copy.graph.erase_node(copy)


def _reader_in(module: GraphModule, node: Node) -> str | None:
    """Return the name of a layout-reading operator that is ``node`` or is in one of its bodies, or None."""
    bodies = [getattr(module, str(source.target), None) for source in node.all_input_nodes if source.op == "get_attr"]
    for call in (node, *(inner for body in bodies if isinstance(body, GraphModule) for inner in calls(body))):
        # The Edge dialect has no views, so there every tensor is contiguous.
        if torch_compat.is_aten_dialect(call.target) and (name := op_name(call)).startswith(_READERS):
            return name.split(".")[1]
    return None


def _holds_tensors(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def _is_contiguous(node: Node) -> bool:
    """Tell whether the result is contiguous for every input. ``Tensor.is_contiguous`` would guard on dynamic sizes."""
    if not is_tensor(node):
        return False
    value, expected = node.meta["val"], 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not same_size(size, 1) and not same_size(stride, expected):
            return False
        expected = expected * size
    return True
