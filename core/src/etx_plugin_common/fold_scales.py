"""``common/fold-scales``: fold constant scales and shifts into the weights beside them.

The pass handles a layer scale or any other constant after a layer, attention's scale, and a scale before a convolution,
as in an image's normalization.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Constants,
    Editor,
    arguments,
    channel_axis,
    fold_into_layer,
    layer_weights,
    make_pass,
    permutation,
    same_shape,
    shape,
)

aten = torch.ops.aten
# For each operator, a function that turns its constant into a scale and a shift.
_AFFINE: dict[Any, Any] = {
    aten.mul.Tensor: lambda value: (value, None),
    aten.div.Tensor: lambda value: (1 / value, None),
    aten.add.Tensor: lambda value: (None, value),
    aten.sub.Tensor: lambda value: (None, -value),
}


@make_pass
def run(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if node.target in _AFFINE and not node.kwargs:
            _fold_after_layer(node, editor)
        elif node.target is aten.scaled_dot_product_attention.default:
            _fold_attention_scale(node, editor.constants)
        elif node.target is aten.conv2d.default and layer_weights(node, editor.constants):
            _fold_before_convolution(node, editor)


def _fold_after_layer(node: Node, editor: Editor) -> None:
    x: Any
    constants, (x, other) = editor.constants, node.args
    if x in constants and node.target in (aten.mul.Tensor, aten.add.Tensor):
        x, other = other, x
    value = torch.tensor(float(other)) if isinstance(other, int | float) else constants.get(other)
    if value is None or value.dtype != torch.float32 or not isinstance(x, Node):
        return
    if (layer := _layer_behind(x, value, constants)) and same_shape(shape(x), shape(node)):
        if editor.may_change(node) and fold_into_layer(layer, constants, *_AFFINE[node.target](value)):
            editor.replace(node, x)


def _layer_behind(x: Any, value: torch.Tensor, constants: Constants) -> Node | None:
    """Return the layer whose only use is ``x``, provided that ``value`` varies only along that layer's channels."""
    axes = [axis - value.dim() for axis, size in enumerate(value.shape) if size != 1]
    while len(x.users) == 1 and len(axes) <= 1:
        if layer_weights(x, constants):
            fits = axes in ([], [channel_axis(x)]) and value.numel() in (1, shape(x)[channel_axis(x)])
            return x if fits else None
        if (order := permutation(x)) is not None and value.dim() <= len(order):
            axes = [order[axis] - len(order) for axis in axes]
        elif axes or x.target is not aten.reshape.default:
            break
        x = x.args[0]
    return None


def _fold_before_convolution(layer: Node, editor: Editor) -> None:
    """Fold a scale before a convolution into its weight.

    A shift is not folded, since it would also shift the padding.
    """
    constants, given, moves = editor.constants, arguments(layer), list[Any]()
    x = given["input"]
    while len(x.users) == 1 and x.target in (aten.permute.default, aten.reshape.default):
        moves.insert(0, x)
        x = x.args[0]
    if x.target not in (aten.mul.Tensor, aten.div.Tensor) or len(x.users) > 1 or x.args[1] not in constants:
        return
    is_static = all(isinstance(size, int) for item in (x, *moves) for size in shape(item))
    source, weight = x.args[0], constants[given["weight"]]
    if not is_static or given["groups"] > 1 or shape(source) != shape(x) or source.meta["val"].dtype != weight.dtype:
        return
    scales = _AFFINE[x.target](constants[x.args[1]])[0].expand(shape(x))
    for move in moves:
        scales = move.target(scales, *move.args[1:])
    scales = scales.movedim(-3, 0).flatten(1)
    weight = weight * scales[:, :1, None]
    if scales.numel() and (scales == scales[:, :1]).all() and weight.isfinite().all() and editor.may_change(x):
        layer.replace_input_with(given["weight"], constants.add(given["weight"].name, weight))
        editor.replace(x, source)


def _fold_attention_scale(node: Node, constants: Constants) -> None:
    given = arguments(node)
    query, width = given["query"], shape(given["query"])[-1]
    if given["scale"] == 1 or isinstance(given["scale"], Node) or not isinstance(width, int):
        return
    scale = torch.tensor(width**-0.5 if given["scale"] is None else given["scale"], dtype=torch.float32)
    if list(given.values()).count(query) == 1 and (layer := _layer_behind(query, scale, constants)):
        if fold_into_layer(layer, constants, scale):
            node.update_kwarg("scale", 1.0)
