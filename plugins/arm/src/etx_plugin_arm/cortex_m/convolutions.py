"""Keep convolutions away from the shapes on which CMSIS-NN differs from the operators' Python forms.

Verification runs those forms, and so cannot see these faults. Each was found by running CMSIS-NN under QEMU.
Images here are channels last, and weights are output channels, rows, columns and input channels.
"""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from torch.fx import Node

import etx
from etx.graph import Match, Rule, arguments, module_name, shape
from etx_plugin_arm import _compat

edge = _compat.edge.aten
_PLAIN = _compat.edge.cortex_m.quantized_conv2d_nhwc.default
_DEPTHWISE = _compat.edge.cortex_m.quantized_depthwise_conv2d_nhwc.default
_TRANSPOSED = _compat.edge.cortex_m.quantized_transpose_conv2d_nhwc.default
# The kernels count places in int16, and sizes in uint16.
_LONGEST_SIDE, _LARGEST_SIZE = 2**15 - 1, 2**16 - 1


def rules(target: CortexMTargetConfig) -> list[Rule]:
    kernels = _Kernels(target)
    layers = [_PLAIN, _DEPTHWISE]
    for_helium = [
        Rule(
            layers, kernels.padded_before, where=lambda match: _is_a_faulty_row(match) and _padding_is_in_the_way(match)
        ),
        Rule(layers, kernels.as_a_column, where=_is_a_faulty_row),
    ]
    return [
        Rule(layers, kernels.in_strips, where=lambda match: _long_axis(match) == 1),
        Rule(layers, kernels.in_strips, where=lambda match: _long_axis(match) == 2),
        *(for_helium if _compat.has_helium(target) else []),
        Rule(_TRANSPOSED, kernels.cropped_afterwards, where=_has_faulty_edges),
        Rule(_TRANSPOSED, kernels.resize_scratch),
        Rule([*layers, _TRANSPOSED], _refuse, where=_is_too_large),
    ]


class _Kernels:
    """The rewrites. Each call of a kernel has scratch buffers of its own, whose sizes depend on the core."""

    def __init__(self, target: CortexMTargetConfig) -> None:
        self._target = target

    def in_strips(self, match: Match) -> Node:
        add, axis = match.add, _long_axis(match)
        x, stride = _padded(match), match["stride"][axis - 1]
        span = (shape(match["weight"])[axis] - 1) * match["dilation"][axis - 1] + 1
        count, total = max((_LONGEST_SIDE - span) // stride + 1, 1), shape(match.node)[axis]
        strips = []
        for first in range(0, total, count):
            end = (min(first + count, total) - 1) * stride + span
            strip = add(edge.slice_copy.Tensor, x, axis, first * stride, end)
            strips.append(self._call(match, input=strip, padding=[0, 0]))
        return add(edge.cat.default, strips, axis)

    def as_a_column(self, match: Match) -> Node:
        """A row and a column lie alike in memory, so nothing is copied."""
        add, x, weight = match.add, match["input"], match["weight"]
        count, _, width, channels = shape(x)
        column = self._call(
            match,
            input=add(edge.view_copy.default, x, [count, width, 1, channels]),
            weight=match.constants.add(weight.name, match.constants[weight].transpose(1, 2)),
            stride=[match["stride"][1], 1],
            padding=[match["padding"][1], 0],
            dilation=[1, 1],
        )
        return add(edge.view_copy.default, column, list(shape(match.node)))

    def padded_before(self, match: Match) -> Node:
        return self._call(match, input=_padded(match), padding=[0, 0])

    def cropped_afterwards(self, match: Match) -> Node:
        """Its padding only cuts the result. Rows of zeros make a kernel as high as its stride."""
        weight, values = match["weight"], match.constants[match["weight"]]
        if not _runs_reversed(match) and (missing := match["stride"][0] - values.shape[1]) > 0:
            weight = match.constants.add(weight.name, torch.nn.functional.pad(values, (0, 0, 0, 0, 0, missing)))
        kept = [0, match["padding"][1] if match["padding"][1] < values.shape[2] else 0]
        result = self._call(match, weight=weight, padding=kept)
        for axis, size in enumerate(shape(match.node)[1:3], 1):
            if shape(result)[axis] != size:
                start = match["padding"][axis - 1]
                result = match.add(edge.slice_copy.Tensor, result, axis, start, start + size)
        return result

    def resize_scratch(self, match: Match) -> None:
        self._size_scratch(match.node)

    def _call(self, match: Match, **changes: Any) -> Node:
        given = {**match.arguments, **changes}
        for name in (name for name in given if name.endswith("scratch")):
            with match.node.graph.inserting_before(match.node):
                given[name] = match.node.graph.node_copy(given[name])
        node = match.add(match.node.target, *given.values())
        self._size_scratch(node)
        return node

    def _size_scratch(self, node: Node) -> None:
        sizes, given = _compat.scratch_sizes(node, self._target), arguments(node)
        if node.target == _TRANSPOSED and not sizes[1]:
            # CMSIS-NN's own formula has the vertical stride in the place of the horizontal one.
            (filters, height, width, _), (down, across) = shape(given["weight"]), given["stride"]
            columns = (shape(given["input"])[2] - 1) * across + max(width, across)
            sizes[0] = max(sizes[0], 4 * filters * columns * max(height, down))
        for buffer, size in zip(node.args[-len(sizes) :], sizes, strict=True):
            _compat.resize_allocation(buffer, size)


def _padded(match: Match) -> Node:
    if not any(padding := list(match["padding"])):
        return match["input"]
    top, left, bottom, right = padding * (4 // len(padding))  # ExecuTorch 1.6 may give all four sides.
    sides = [0, 0, left, right, top, bottom]
    return match.add(edge.constant_pad_nd.default, match["input"], sides, -match["input_offset"])


def _long_axis(match: Match) -> int:
    """The first axis that is too long for a kernel, or 0."""
    sides = (shape(match["input"])[axis] + 2 * match["padding"][axis - 1] for axis in (1, 2))
    return next((axis for axis, side in enumerate(sides, 1) if side > _LONGEST_SIDE), 0)


def _is_a_faulty_row(match: Match) -> bool:
    """Helium's function for one row miscounts the windows at the ends, and knows no padding above and below."""
    (_, height, width, channels), (_, rows, columns, depth) = shape(match["input"]), shape(match["weight"])
    # With one input channel, a depthwise convolution is run as a plain one.
    is_plain = channels == (1 if match.node.target == _DEPTHWISE else depth)
    stride, (above, pad, *_) = match["stride"][1], match["padding"]
    if not (is_plain and height == rows == match["dilation"][1] == 1 and stride * channels % 4 == 0):
        return False
    return bool(above or (width + 2 * pad - columns) % stride or (pad and (pad - 1) % stride))


def _padding_is_in_the_way(match: Match) -> bool:
    """Of making a column: the result has more than one row, or the input is a single pixel."""
    return match["padding"][0] > 0 or (match["padding"][1] > 0 and shape(match["input"])[2] == 1)


def _runs_reversed(match: Match) -> bool:
    """Whether CMSIS-NN runs a transposed convolution as a plain one. Otherwise it sums rows in a rolling buffer."""
    return max(match["stride"]) <= 2 and shape(match["input"])[3] > 16


def _has_faulty_edges(match: Match) -> bool:
    (_, height, width, _), (above, beside), down = shape(match["weight"]), match["padding"], match["stride"][0]
    if _runs_reversed(match):  # Its padding would be negative, and is unsigned.
        return above >= height or beside >= width
    # The rolling buffer writes rows past the result's end. Before CMSIS-NN 8.0.0, it also misplaces them unless the
    # padding is whole strides; a header cannot tell that release from the snapshots just before it.
    return above > height - down or above % down != 0


def _is_too_large(match: Match) -> bool:
    x, result = shape(match["input"]), shape(match.node)
    sizes = [x[0], x[3], result[3]]
    if match.node.target != _TRANSPOSED:
        return max(sizes) > _LARGEST_SIZE or bool(_long_axis(match))
    sizes += [*result[1:3], *(side * step for side, step in zip(x[1:3], match["stride"], strict=True))]
    return _runs_reversed(match) and max(sizes) > _LARGEST_SIZE


def _refuse(match: Match) -> None:
    raise etx.ExportError(
        f"The convolution in {module_name(match.node)} is too large for CMSIS-NN, which counts in 16 bits: "
        f"it takes {list(shape(match['input']))} and gives {list(shape(match.node))}, channels last.",
        "Give the model shorter inputs, or name that layer in --keep-float.",
        code="over-limit",
    )
