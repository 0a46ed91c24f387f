"""Find linears and convolutions that have their own weights, and fold a scale and a shift into them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph.constants import Constants
from etx.graph.nodes import arguments, shape

aten = torch.ops.aten
_LAYERS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding)


def layer_weights(node: Any, constants: Constants) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """Return the weight and the bias of a linear, or of a 1D or 2D convolution.

    Return None for any other node, or unless the weight is a float32 constant that only this node uses. A changed copy
    of a shared weight would make the program larger.
    """
    if not isinstance(node, Node) or node.target not in _LAYERS:
        return None
    weight, bias = (arguments(node)[name] for name in ("weight", "bias"))
    if weight not in constants or len(weight.users) > 1:
        return None
    if constants[weight].dtype != torch.float32 or constants[weight].dim() < 2:
        return None
    if bias is not None and (bias not in constants or shape(bias) != shape(weight)[:1]):
        return None
    return constants[weight], constants.get(bias)


def channel_axis(layer: Node) -> int:
    """Return the channel axis in the result of a linear or a convolution, as a negative index."""
    return -1 if layer.target is aten.linear.default else 1 - len(shape(arguments(layer)["weight"]))


def fold_into_layer(
    layer: Node, constants: Constants, scale: torch.Tensor | None = None, shift: torch.Tensor | None = None
) -> bool:
    """Change ``layer`` to compute ``result * scale + shift``. Each of the two has one value, or one per channel.

    Return False and change nothing if ``layer_weights`` rejects the layer, or if the new values overflow.
    """
    found = layer_weights(layer, constants)
    if found is None:
        return False
    weight, bias = found
    if scale is not None:
        weight = weight * scale.reshape(-1, *[1] * (weight.dim() - 1))
        bias = None if bias is None else bias * scale.reshape(-1)
    if shift is not None:
        bias = (torch.zeros(len(weight)) if bias is None else bias) + shift.reshape(-1)
    if not all(bool(tensor.float().sum().isfinite()) for tensor in (weight, bias) if tensor is not None):
        return False
    name = arguments(layer)["weight"].name
    new = (constants.add(name, weight), None if bias is None else constants.add(f"{name}_bias", bias))
    layer.args = (layer.args[0], *new, *layer.args[3:])
    layer.kwargs = {key: value for key, value in layer.kwargs.items() if key not in ("weight", "bias")}
    return True
