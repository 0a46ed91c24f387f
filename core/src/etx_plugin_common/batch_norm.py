"""``common/batch-norm``: fold a batch norm into the layer before it, so that later passes see one layer."""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Match, Rule, channel_axis, fold_into_layer, layer_weights, make_pass, shape

_PARAMETERS = ("running_mean", "running_var", "weight", "bias")


def _check(match: Match) -> str | None:
    layer = match["input"]
    if match["training"] or match["running_mean"] is None or match["running_var"] is None:
        return "it uses the statistics of each batch"
    if not all(match[name] is None or match[name] in match.constants for name in _PARAMETERS):
        return "its parameters are not constants"
    if not layer_weights(layer, match.constants):
        return "it does not follow a linear, conv1d or conv2d with float32 weights of its own"
    if len(layer.users) > 1:
        return "the result of the layer before it is also read elsewhere"
    if channel_axis(layer) + len(shape(layer)) != 1:
        return "its channels are not those of the layer before it"
    return None


def _fold(match: Match) -> Node | None:
    mean, variance, weight, bias = (match.constants.get(match[name]) for name in _PARAMETERS)
    scale = torch.rsqrt(variance + match["eps"]) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - scale * mean  # type: ignore[operator]
    if fold_into_layer(match["input"], match.constants, scale, shift):
        return match["input"]
    match.editor.decline(match.node, "the folded weights would not be finite")
    return None


run = make_pass(Rule(torch.ops.aten.batch_norm.default, _fold, check=_check))
