"""``common/conv2d``: one-dimensional and transposed convolutions as plain two-dimensional ones.

An NPU tends to take only those, and only with short strides. A longer stride is moved into the channels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from etx.graph import Match, Rule, make_pass, shape, trace

aten = torch.ops.aten
_OF_IMAGES: dict[Any, Any] = {
    aten.conv1d.default: aten.conv2d.default,
    aten.conv1d.padding: aten.conv2d.padding,
    aten.conv_transpose1d.default: aten.conv_transpose2d.input,
}
_LONGEST_STRIDE = 3


def _check(match: Match) -> str | None:
    if not all(match[name] is None or match[name] in match.constants for name in ("weight", "bias")):
        return "its weights are not constants"
    return None if all(isinstance(size, int) for size in shape(match.node)) else "its size is dynamic"


def _as_image(match: Match) -> Node | None:
    add, given = match.add, dict(match.arguments)
    given["input"] = add(aten.unsqueeze.default, given["input"], -2)
    given["weight"] = match.constants.add(given["weight"].name, match.constants[given["weight"]][:, :, None])
    for name in (name for name, value in given.items() if isinstance(value, list)):
        given[name] = [0 if "padding" in name else 1, *given[name]]
    result, axis = add(_OF_IMAGES[match.node.target], *given.values()), len(shape(match.node)) - 1
    return match.after_clamp(result, lambda result: add(aten.squeeze.dim, result, axis))


def _pair(match: Match, name: str) -> list[int]:
    return list(match[name]) * (2 // len(match[name]))


def _is_plain(match: Match) -> bool:
    return max(match["dilation"]) == 1 and len(shape(match.node)) == 4


def _by_phase(match: Match) -> Node | None:
    """The results at each place within a stride are those of a small convolution. They are then interleaved."""
    (down, across), weight, constants = _pair(match, "stride"), match.constants[match["weight"]], match.constants
    weight = pad(weight, (0, -weight.shape[3] % across, 0, -weight.shape[2] % down))
    groups = match["groups"]
    # A kernel for each phase. Without groups, they are one layer.
    weight = weight.unflatten(3, (-1, across)).unflatten(2, (-1, down)).unflatten(0, (groups, -1))
    taps = weight.permute(4, 6, 0, 2, 1, 3, 5).flatten(2, 3).flatten(0, 1).flip(-2, -1)
    taps = taps if groups > 1 else taps.flatten(0, 1)[None]
    repeats = down * across // len(taps)
    count, channels, height, width = shape(match.node)
    # Of all results, with a ring of zeros around the input, those that the layer gives.
    starts, strides = _pair(match, "padding"), (down, across)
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


def _has_phases(match: Match) -> bool:
    strides = _pair(match, "stride")
    is_taken = strides == [2, 2] and match["groups"] == 1 and 1 not in shape(match["input"])[2:]
    return _is_plain(match) and max(strides) > 1 and not is_taken


def _in_blocks(match: Match) -> Node:
    """The values of each stride of a row as the channels of one place."""
    stride, edge, weight = _pair(match, "stride")[1], _pair(match, "padding")[1], match.constants[match["weight"]]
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
    return (
        _is_plain(match) and is_row and not _pair(match, "padding")[0] and _pair(match, "stride")[1] > _LONGEST_STRIDE
    )


run = make_pass(
    Rule(list(_OF_IMAGES), _as_image, check=_check),
    Rule(aten.conv_transpose2d.input, _by_phase, where=_has_phases, check=_check),
    Rule(aten.conv2d.default, _in_blocks, where=_is_a_row_with_a_long_stride, check=_check),
)
