"""``common/conv2d``: rewrite one-dimensional and transposed convolutions as plain two-dimensional ones.

NPUs tend to take only those, and only with short strides. A longer stride is moved into the channels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from etx.graph import Match, Rule, make_pass, shape, trace
from etx_plugin_common.transposed import check, is_plain, pair, rewrite_by_phase

aten = torch.ops.aten
_TWO_DIMENSIONAL: dict[Any, Any] = {
    aten.conv1d.default: aten.conv2d.default,
    aten.conv1d.padding: aten.conv2d.padding,
    aten.conv_transpose1d.default: aten.conv_transpose2d.input,
}
_LONGEST_STRIDE = 3


def rewrite_as_2d(match: Match) -> Node | None:
    add, given = match.add, dict(match.arguments)
    given["input"] = add(aten.unsqueeze.default, given["input"], -2)
    given["weight"] = match.constants.add(given["weight"].name, match.constants[given["weight"]][:, :, None])
    for name in (name for name, value in given.items() if isinstance(value, list)):
        given[name] = [0 if "padding" in name else 1, *given[name]]
    result, axis = add(_TWO_DIMENSIONAL[match.node.target], *given.values()), len(shape(match.node)) - 1
    return match.after_clamp(result, lambda result: add(aten.squeeze.dim, result, axis))


def _has_phases(match: Match) -> bool:
    strides = pair(match, "stride")
    is_taken = strides == [2, 2] and match["groups"] == 1 and 1 not in shape(match["input"])[2:]
    return is_plain(match) and max(strides) > 1 and not is_taken


def _move_stride_to_channels(match: Match) -> Node:
    """Rewrite a long stride as stride 1, by moving the values within each stride into the channels."""
    stride, edge, weight = pair(match, "stride")[1], pair(match, "padding")[1], match.constants[match["weight"]]
    taps = pad(weight, (0, -weight.shape[3] % stride)).unflatten(3, (-1, stride)).permute(0, 4, 1, 2, 3).flatten(1, 2)
    length = (shape(match.node)[3] + taps.shape[3] - 1) * stride

    def blocks(x: Tensor) -> Tensor:
        more = length - edge - x.shape[3]
        x = pad(x, (edge, max(more, 0))) if edge or more > 0 else x
        return x[..., :length].permute(0, 2, 3, 1).reshape(len(x), 1, length // stride, -1).permute(0, 3, 1, 2)

    x = trace(match.add, match.constants, blocks, match["input"])
    return match.add(aten.conv2d.default, x, match.constants.add(match["weight"].name, taps), match["bias"])


def _is_a_row_with_a_long_stride(match: Match) -> bool:
    is_row = shape(match["input"])[-2] == shape(match.node)[-2] == shape(match["weight"])[2] == match["groups"] == 1
    return is_plain(match) and is_row and not pair(match, "padding")[0] and pair(match, "stride")[1] > _LONGEST_STRIDE


run = make_pass(
    Rule(list(_TWO_DIMENSIONAL), rewrite_as_2d, check=check),
    Rule(aten.conv_transpose2d.input, rewrite_by_phase, where=_has_phases, check=check),
    Rule(aten.conv2d.default, _move_stride_to_channels, where=_is_a_row_with_a_long_stride, check=check),
)
