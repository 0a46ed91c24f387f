"""Respell operators in the one form that Arm's quantizer knows. One that it passes over splits the partition."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx.graph import Builder, arguments
from etx_plugin_arm.quantization.pointwise import functional_name

aten = torch.ops.aten

_SYNONYMS = {
    "concat.default": aten.cat.default,
    "concatenate.default": aten.cat.default,
    "absolute.default": aten.abs.default,
    "negative.default": aten.neg.default,
    "swapaxes.default": aten.transpose.int,
    "swapdims.default": aten.transpose.int,
}


_ENDS = {aten.max.dim: (aten.amax.default, aten.argmax.default), aten.min.dim: (aten.amin.default, aten.argmin.default)}


def _split_ends(model: GraphModule) -> None:
    """The quantizer fails on a maximum whose place is read too, as a detector's class is."""
    for node in [node for node in model.graph.nodes if node.target in _ENDS]:
        x, axis, keeps = arguments(node).values()
        for item in list(node.users) if any(user.args[1] == 1 and user.users for user in node.users) else ():
            is_place = item.args[1] == 1
            item.replace_all_uses_with(
                Builder(node)(_ENDS[node.target][is_place], x, axis if is_place else [axis], keeps)
            )
            model.graph.erase_node(item)
        if not node.users:
            model.graph.erase_node(node)


def _fill_numbers(model: GraphModule) -> None:
    """The quantizer takes every ``scalar_tensor`` for a constant, also one of a number that ``item()`` gave."""
    for node in model.graph.find_nodes(op="call_function", target=aten.scalar_tensor.default):
        if isinstance(node.args[0], Node):
            blank = Builder(node)(aten.zeros.default, [], dtype=node.meta["val"].dtype)
            node.target, node.args, node.kwargs = aten.fill.Scalar, (blank, node.args[0]), {}


def normalize(model: GraphModule) -> None:
    _split_ends(model)
    _fill_numbers(model)
    for node in model.graph.nodes:
        if node.op != "call_function" or not str(node.target).startswith("aten."):
            continue
        name = functional_name(node)
        # The core leaves only such in-place operators as write to a tensor that nothing else sees.
        if torch.Tag.pointwise in node.target.tags and name != str(node.target).removeprefix("aten."):
            packet, _, overload = name.partition(".")
            node.target = getattr(getattr(aten, packet), overload, node.target)
        node.target = _SYNONYMS.get(name, node.target)
        if bounds := _bounds(node, name):
            source, (low, high) = node.args[0], bounds
            # From zero, a convolution does it for nothing.
            if low == 0 and source.meta["val"].is_floating_point():
                # Tracing drops an argument that has its default, and Arm's lowering then misses it.
                limits = () if high is None else (0.0, math.nextafter(1, 2) if high == 1 else high)
                node.target, node.args = aten.hardtanh.default if limits else aten.relu.default, (source, *limits)
            else:
                node.target, node.args = aten.clamp.default, (source, low, high)
            node.kwargs = {}
    model.recompile()


def _bounds(node: Node, name: str) -> tuple[Any, Any] | None:
    first, second, *_ = *node.args[1:], None, None
    bounds = {
        "relu6.default": (0.0, 6.0),
        "hardtanh.default": (-1.0 if first is None else first, 1.0 if second is None else second),
        "clamp_min.default": (first, None),
        "clamp_max.default": (None, first),
        "clamp.default": (node.kwargs.get("min", first), node.kwargs.get("max", second)),
        "clip.default": (node.kwargs.get("min", first), node.kwargs.get("max", second)),
    }.get(name)
    return None if bounds is None or any(isinstance(bound, Node) for bound in bounds) else bounds
