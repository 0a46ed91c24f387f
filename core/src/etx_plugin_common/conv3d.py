"""``common/conv3d``: rewrite a three-dimensional convolution as a two-dimensional one, which ExecuTorch can run.

The input frames that each output frame reads become channels, and the output frames become the batch.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import conv2d, pad

from etx.graph import Match, Rule, make_pass, shape, trace


def _rewrite_as_2d(match: Match) -> Node:
    stride, padding, dilation = (
        list(match[name]) * (3 // len(match[name])) for name in ("stride", "padding", "dilation")
    )
    weight, taps, frames = match["weight"], shape(match["weight"])[2], shape(match.node)[-3]
    # A quantizer needs the weight itself, not a view.
    if weight in match.constants and not match.editor.context.will_train:
        weight = match.constants.add(weight.name, match.constants[weight].flatten(1, 2))

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = (pad(x, (0, 0, 0, 0, padding[0], padding[0])) if padding[0] else x).transpose(-3, -4)
        starts = range(0, taps * dilation[0], dilation[0])
        windows = [x[..., start : start + (frames - 1) * stride[0] + 1 : stride[0], :, :, :] for start in starts]
        images = torch.cat(windows, -2).reshape(-1, x.shape[-3] * taps, *x.shape[-2:])
        weight = weight.flatten(1, 2) if weight.dim() > 4 else weight
        y = conv2d(images, weight, bias, stride[1:], padding[1:], dilation[1:], match["groups"])
        return y.unflatten(0, (*x.shape[:-4], frames)).transpose(-3, -4)

    return trace(match.add, match.constants, convolution, match["input"], weight, match["bias"])


def _check(match: Match) -> str | None:
    return None if isinstance(shape(match.node)[-3], int) else "its number of frames is dynamic"


run = make_pass(Rule(torch.ops.aten.conv3d.default, _rewrite_as_2d, check=_check), functional=False)
