"""``qualcomm/forms``: write the operators that the NPU lacks with those that it has.

This runs before quantization, so that every tensor between the new operators gets a range of its own.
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
    is_pure,
    keep_on_cpu,
    make_pass,
    op_name,
    stays_on_cpu,
    trace,
)
from etx_plugin_qualcomm import _compat, operators
from etx_plugin_qualcomm.passes import substitutes


def _keep_infinities_on_cpu(editor: Editor) -> None:
    for node in editor.graph.nodes:
        if get_mark(node, "common/reads-infinity"):
            keep_on_cpu(node, "it reads a mask that may hold -Inf")


def _expand(editor: Editor) -> None:
    """Replace each operator with its substitute or its decomposition, and then do the same with the new ones."""
    waiting = [(node, frozenset[Any]()) for node in reversed(editor.graph.nodes)]
    while waiting:
        node, within = waiting.pop()
        if node.op != "call_function" or not node.users or node.target in within or not _may_rewrite(node, editor):
            continue
        last = node.prev
        if (results := _rewritten(node, editor)) is None:
            continue
        added: list[Node] = []
        while (newest := (added[-1] if added else node).prev) is not last and newest.op != "placeholder":
            added.append(newest)
        waiting += [(item, within | {node.target}) for item in added]
        if isinstance(results, Node):
            editor.replace(node, results)
        else:
            for item in list(node.users):
                editor.replace(item, results[item.args[1]])


def _may_rewrite(node: Node, editor: Editor) -> bool:
    if stays_on_cpu(node) or not is_pure(node) or not op_name(node).startswith("aten."):
        return False
    values = [item.meta.get("val") for item in (node, *node.all_input_nodes)]
    tensors = [x for value in values for x in (value if isinstance(value, tuple | list) else [value]) if x is not None]
    return all(isinstance(x, torch.Tensor) and all(type(size) is int for size in x.shape) for x in tensors)


def _rewritten(node: Node, editor: Editor) -> Any:
    function = substitutes.find(node, editor.constants)
    if function is None and not operators.kind(node):
        function = _compat.decomposition(node.target)
    if function is None or not editor.may_change(node):
        return None

    def declining(*args: Any, **kwargs: Any) -> Any:
        return None if (result := function(*args, **kwargs)) is NotImplemented else result

    return trace(Builder(node), editor.constants, declining, *node.args, **node.kwargs)


def _pack_constants(editor: Editor) -> None:
    """Store each weight contiguously. A channels-last one would make its layer's result channels-last too."""
    for node, value in list(editor.constants.items()):
        if value.dim() > 3 and not value.is_contiguous() and node.users:
            editor.replace(node, editor.constants.add(node.name, value))


run = make_pass(_keep_infinities_on_cpu, _pack_constants, _expand, fold_constants)
