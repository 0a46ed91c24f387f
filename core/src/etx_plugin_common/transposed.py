"""``common/transposed``: rewrite transposed convolutions as plain ones, for a backend that takes none."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from etx.graph import Match, Rule, make_pass, shape, trace

aten = torch.ops.aten


def check(match: Match) -> str | None:
    if not all(match[name] is None or match[name] in match.constants for name in ("weight", "bias")):
        return "its weights are not constants"
    return None if all(isinstance(size, int) for size in shape(match.node)) else "its size is dynamic"


def pair(match: Match, name: str) -> list[int]:
    return list(match[name]) * (2 // len(match[name]))


def is_plain(match: Match) -> bool:
    return max(match["dilation"]) == 1 and len(shape(match.node)) == 4


def rewrite_by_phase(match: Match) -> Node | None:
    """Compute each phase, an offset within the stride, with a small convolution, and interleave the results."""
    (down, across), weight, constants = pair(match, "stride"), match.constants[match["weight"]], match.constants
    weight = pad(weight, (0, -weight.shape[3] % across, 0, -weight.shape[2] % down))
    groups = match["groups"]
    # There is one kernel for each phase. Without groups, they are joined into one layer.
    weight = weight.unflatten(3, (-1, across)).unflatten(2, (-1, down)).unflatten(0, (groups, -1))
    taps = weight.permute(4, 6, 0, 2, 1, 3, 5).flatten(2, 3).flatten(0, 1).flip(-2, -1)
    taps = taps if groups > 1 else taps.flatten(0, 1)[None]
    repeats = down * across // len(taps)
    count, channels, height, width = shape(match.node)
    # Pad the input so that the phases cover every output of the layer. The surplus is cut off at the end.
    starts, strides = pair(match, "padding"), (down, across)
    pads = []
    for axis in (1, 0):
        last, reach = (starts[axis] + (height, width)[axis] - 1) // strides[axis], taps.shape[3 + axis] - 1
        pads += [reach, max(last + 1 - shape(match["input"])[2 + axis], 0)]
    padded = match.add(aten.constant_pad_nd.default, match["input"], pads) if any(pads) else match["input"]
    results = []
    for kernel in taps:
        bias = match["bias"] and constants.add(match["bias"].name, constants[match["bias"]].repeat(repeats))
        own = constants.add(match["weight"].name, kernel)
        results.append(match.add(aten.conv2d.default, padded, own, bias, [1, 1], [0, 0], [1, 1], groups))
    result = match.add(aten.cat.default, results, 1) if groups > 1 else results[0]

    def interleaved(x: Tensor) -> Tensor:
        rows, columns = x.shape[2:]
        x = x.permute(0, 2, 3, 1)
        x = x.reshape(count * rows, columns, down, -1).transpose(1, 2) if down > 1 else x
        x = x.reshape(count, rows * down, columns * across, channels)
        return x[:, starts[0] : starts[0] + height, starts[1] : starts[1] + width].permute(0, 3, 1, 2)

    return match.after_clamp(result, lambda result: trace(match.add, constants, interleaved, result))


run = make_pass(Rule(aten.conv_transpose2d.input, rewrite_by_phase, where=is_plain, check=check))
