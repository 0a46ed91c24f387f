"""``common/simplify``: remove constant arithmetic, repeated work, and casts or copies that change nothing.

Each of those would run on a portable kernel, and would cut a backend's partition in two.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    arguments,
    drop_neutral,
    fold_constants,
    is_pure,
    is_tensor,
    make_pass,
    packet_name,
    same_shape,
    same_size,
    shape,
)

aten = torch.ops.aten
# If these operators keep the shape and dtype of their first argument, they also keep its values.
_COPIES = {
    *("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "type_as", "repeat"),
    *("expand", "expand_as", "reshape", "reshape_as", "flatten", "slice", "squeeze"),
}
_FILLS = {aten.new_ones.default: 1, aten.new_zeros.default: 0}
# The value that each fills with, or None if that is its second argument.
_LIKES: dict[Any, int | None] = {aten.ones_like.default: 1, aten.zeros_like.default: 0, aten.zero.default: 0}
_LIKES |= {aten.full_like.default: None, aten.fill.Scalar: None}


def _drop_copies(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        source: Any = node.args[0] if node.op == "call_function" and node.args else None
        if not (isinstance(source, Node) and is_tensor(source) and is_tensor(node) and is_pure(node)):
            continue
        dtype, add = node.meta["val"].dtype, Builder(node)
        if packet_name(node) in _COPIES:
            if dtype == source.meta["val"].dtype and same_shape(shape(source), shape(node)):
                if all(user.op != "output" for user in node.users):  # A copy fixes an output's memory layout.
                    editor.replace(node, source)
            elif node.target is aten.expand_as.default and all(isinstance(size, int) for size in shape(node)):
                editor.replace(node, add(aten.expand.default, source, list(shape(node))))
        elif node.target in _FILLS:
            editor.replace(node, add(aten.full.default, node.args[1], _FILLS[node.target], dtype=dtype))
        elif node.target in _LIKES and all(isinstance(size, int) for size in shape(node)):
            value = node.args[1] if _LIKES[node.target] is None else _LIKES[node.target]
            editor.replace(node, add(aten.full.default, list(shape(node)), value, dtype=dtype))
        elif node.target is aten.ge.Scalar and node.args[1] == 0 and (count := _arange_length(source)) is not None:
            # Hugging Face writes "every position" like this, which is not a constant under dynamic shapes.
            sizes = [size if isinstance(size, int) else count for size in shape(node)]
            editor.replace(
                node, add(aten.expand.default, editor.constants.add("true", torch.ones(1, dtype=torch.bool)), sizes)
            )


def _arange_length(node: Any) -> Any:
    """Return ``n`` if the node is ``arange(n)`` with added dimensions, and None otherwise."""
    while node.target is aten.unsqueeze.default or (node.target is aten.add.Tensor and node.args[1] == 0):
        node = node.args[0]
    return node.args[0] if node.target is aten.arange.default else None


def _rewrite_global_pooling(editor: Editor) -> None:
    """Rewrite global pooling of a channels-last image as a mean.

    PyTorch's decomposition would add an ``as_strided``.
    """
    for node in editor.graph.find_nodes(op="call_function", target=aten.adaptive_avg_pool2d.default):
        source = node.all_input_nodes[0]
        if node.args[1] in ([1], [1, 1]) and same_size(source.meta["val"].stride(-3), 1) and len(shape(node)) == 4:
            mean = Builder(node)(aten.mean.dim, source, [2, 3], True)
            # A quantizer that selects by a module's class would expect a pooling operator in that module.
            stack = node.meta.get("nn_module_stack", {})
            mean.meta["nn_module_stack"] = {key: (path, "torch.nn.Module") for key, (path, _) in stack.items()}
            editor.replace(node, mean)


def _merge_repeats(editor: Editor) -> None:
    editor.constants.sweep()
    seen: dict[tuple[Any, str], Node] = {}
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and is_pure(node) and not _is_random(node):
            # Compared as text, 1, 1.0 and True differ, as they do for an operator.
            if (first := seen.setdefault((node.target, repr((node.args, node.kwargs))), node)) is not node:
                editor.replace(node, first)


def _is_random(node: Node) -> bool:
    return bool(arguments(node).get("train") or arguments(node).get("dropout_p"))


run = make_pass(_drop_copies, fold_constants, drop_neutral, _rewrite_global_pooling, _merge_repeats)
