"""Linears and convolutions with weights of their own, and folding a scale and a shift into them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx_plugin_xnnpack.builder import arguments, shape
from etx_plugin_xnnpack.constants import Constants

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding)


def parts(node: Any, constants: Constants) -> tuple[torch.Tensor, torch.Tensor | None] | None:
    """The weight and the bias, if ``node`` is such a layer."""
    if not isinstance(node, Node) or (node.target is not aten.linear.default and node.target not in _CONVOLUTIONS):
        return None
    weight, bias = (arguments(node)[name] for name in ("weight", "bias"))
    if not constants.is_own(weight) or constants[weight].dim() < 2:
        return None
    if bias is not None and (bias not in constants or shape(bias) != shape(weight)[:1]):
        return None
    return constants[weight], constants.get(bias)


def channel_axis(layer: Node) -> int:
    """Of the result, counted from its end."""
    return -1 if layer.target is aten.linear.default else 1 - len(shape(arguments(layer)["weight"]))


def _set_parts(layer: Node, constants: Constants, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """False, with no change, if the new values overflowed."""
    if not all(bool(tensor.float().sum().isfinite()) for tensor in (weight, bias) if tensor is not None):
        return False
    name = arguments(layer)["weight"].name
    new = (constants.add(name, weight, layer), None if bias is None else constants.add(f"{name}_bias", bias, layer))
    layer.args = (layer.args[0], *new, *layer.args[3:])
    layer.kwargs = {key: value for key, value in layer.kwargs.items() if key not in ("weight", "bias")}
    return True


def fold_after(layer: Node, constants: Constants, scale: Any = None, shift: Any = None) -> bool:
    """Have ``layer`` give ``result * scale + shift``. Each has one value, or one for each channel."""
    found = parts(layer, constants)
    if found is None:
        return False
    weight, bias = found
    if scale is not None:
        weight = weight * scale.reshape(-1, *[1] * (weight.dim() - 1))
        bias = None if bias is None else bias * scale.reshape(-1)
    if shift is not None:
        bias = (torch.zeros(len(weight)) if bias is None else bias) + shift.reshape(-1)
    return _set_parts(layer, constants, weight, bias)


def pair(value: Any) -> list[int]:
    """A convolution's stride, padding or dilation, for both axes."""
    return list(value) * (2 // len(value))
