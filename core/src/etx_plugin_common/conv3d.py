"""``common/conv3d``: rewrite a three-dimensional convolution as a two-dimensional one, which ExecuTorch can run.

The input frames that each output frame reads become channels, and the output frames become the batch.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import conv2d, pad

from etx.graph import Match, Rule, make_pass, shape, trace


def _for_three_axes(setting: Sequence[int]) -> list[int]:
    return list(setting) * (3 // len(setting))


def _rewrite_as_2d(match: Match) -> Node:
    stride, dilation = (_for_three_axes(match[name]) for name in ("stride", "dilation"))
    weight, taps = match["weight"], shape(match["weight"])[2]
    if isinstance(padding := match["padding"], str):
        span = (taps - 1) * dilation[0] * (padding == "same")
        before, after = span // 2, span - span // 2
    else:
        before, *padding = _for_three_axes(padding)
        after = before
    # A quantizer needs the weight itself, not a view.
    if weight in match.constants and not match.editor.context.will_train:
        weight = match.constants.add(weight.name, match.constants[weight].flatten(1, 2))

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = (pad(x, (0, 0, 0, 0, before, after)) if after else x).transpose(-3, -4)
        starts = range(0, taps * dilation[0], dilation[0])
        frames = (x.shape[-4] - starts[-1] - 1) // stride[0] + 1
        windows = [x[..., start : start + (frames - 1) * stride[0] + 1 : stride[0], :, :, :] for start in starts]
        images = torch.cat(windows, -2).reshape(-1, x.shape[-3] * taps, *x.shape[-2:])
        weight = weight.flatten(1, 2) if weight.dim() > 4 else weight
        y = conv2d(images, weight, bias, stride[1:], padding, dilation[1:], match["groups"])
        return y.unflatten(0, (*x.shape[:-4], frames)).transpose(-3, -4)

    return trace(match.add, match.constants, convolution, match["input"], weight, match["bias"])


_CONVOLUTIONS = [torch.ops.aten.conv3d.default, torch.ops.aten.conv3d.padding]
run = make_pass(Rule(_CONVOLUTIONS, _rewrite_as_2d), functional=False)
