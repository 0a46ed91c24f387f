"""``arm/cortex-m-forms``: convolutions and pooling in the forms that CMSIS-NN has kernels for.

ExecuTorch's quantizer passes over the others, which then run in float. Beside an NPU, only the layers that are kept on
the CPU are changed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Match, PassResult, Rule, layer_weights, make_pass, shape
from etx_plugin_arm.options import CortexMOptions

aten = torch.ops.aten
# Each operator of a line, with that of an image.
_OF_IMAGES: dict[Any, Any] = {
    aten.conv_transpose1d.default: aten.conv_transpose2d.input,
    aten.max_pool1d.default: aten.max_pool2d.default,
    aten.avg_pool1d.default: aten.avg_pool2d.default,
    aten.adaptive_avg_pool1d.default: aten.adaptive_avg_pool2d.default,
}
_WITH_NUMBERS: dict[Any, Any] = {aten.conv1d.padding: aten.conv1d.default, aten.conv2d.padding: aten.conv2d.default}


def _each(sizes: list[int], count: int) -> list[int]:
    return list(sizes) * (count // len(sizes))


def _with_numbers(match: Match) -> Node:
    """For padding by name. What is uneven in it is padded before."""
    x, kernel = match["input"], shape(match["weight"])[2:]
    spans = [(size - 1) * step for size, step in zip(kernel, _each(match["dilation"], len(kernel)), strict=True)]
    spans = spans if match["padding"] == "same" else [0] * len(kernel)
    if any(uneven := [size for span in reversed(spans) for size in (0, span % 2)]):
        x = match.add(aten.constant_pad_nd.default, x, uneven)
    given = {**match.arguments, "input": x, "padding": [span // 2 for span in spans]}
    return match.add(_WITH_NUMBERS[match.node.target], *given.values())


def _as_image(match: Match) -> Node | None:
    """A line as an image of one row."""
    add, (x, *rest) = match.add, match.arguments.items()
    given = [add(aten.unsqueeze.default, x[1], 2)]
    for name, value in rest:
        if name == "weight":
            value = match.constants.add(value.name, match.constants[value][:, :, None])
        elif isinstance(value, list) and value:
            value = [0 if "padding" in name else 1, *value]
        given.append(value)
    return match.after_clamp(
        add(_OF_IMAGES[match.node.target], *given), lambda result: add(aten.squeeze.dim, result, 2)
    )


def _is_a_batch_of_lines(match: Match) -> bool:
    weight = match.arguments.get("weight")
    # With ceil_mode, its padding could not be made a step of its own.
    is_padded = match.node.target is aten.avg_pool1d.default and any(match["padding"]) and match["ceil_mode"]
    return len(shape(match.node)) == 3 and not is_padded and (weight is None or weight in match.constants)


def _in_pairs(match: Match) -> dict[str, Any]:
    """The arguments with one number for each axis. A pool without a stride steps by its kernel."""
    given = match.arguments.items()
    return {
        name: _each(value or match["kernel_size"], 2) if isinstance(value, list) else value for name, value in given
    }


def _has_a_short_list(match: Match) -> bool:
    return any(isinstance(value, list) and len(value) < 2 for value in match.node.args)


def _padded_before(match: Match) -> Node:
    rows, columns = _each(match["padding"], 2)
    x = match.add(aten.constant_pad_nd.default, match["self"], [columns, columns, rows, rows])
    return match.add(match.node.target, *{**_in_pairs(match), "self": x, "padding": [0, 0]}.values())


def _would_be_padded_wrongly(match: Match) -> bool:
    """ExecuTorch pads an image of one row, or of one column and one channel, along the wrong axes."""
    _, channels, height, width = shape(match["self"])
    is_padded = any(match["padding"]) and match["count_include_pad"] and not match["ceil_mode"]
    return is_padded and (height == 1 or width == channels == 1)


def _without_output_padding(match: Match) -> Node | None:
    """One more row of input gives the rows that were asked for, and some to cut off."""
    add, (rows, columns) = match.add, (int(size > 0) for size in _each(match["output_padding"], 2))
    x = add(aten.constant_pad_nd.default, match["input"], [0, columns, 0, rows])
    given = {**match.arguments, "input": x, "output_padding": [0, 0]}

    def cropped(result: Node) -> Node:
        for axis in (axis for axis in (2, 3) if shape(result)[axis] != shape(match.node)[axis]):
            result = add(aten.slice.Tensor, result, axis, 0, shape(match.node)[axis])
        return result

    return match.after_clamp(add(match.node.target, *given.values()), cropped)


def _has_output_padding(match: Match) -> bool:
    is_plain = match["groups"] == max(match["dilation"]) == 1 and len(shape(match.node)) == 4
    return is_plain and any(match["output_padding"])


def _with_a_batch(match: Match) -> Node | None:
    add, (x, *rest) = match.add, match.arguments.values()
    result = add(match.node.target, add(aten.unsqueeze.default, x, 0), *rest)
    return match.after_clamp(result, lambda result: add(aten.squeeze.dim, result, 0))


def _linear_as_convolution(match: Match) -> Node | None:
    """Ethos-U's quantizer gives each channel a scale, which CMSIS-NN's operator for a linear does not take."""
    add, x, weight = match.add, match["input"], match.constants[match["weight"]]
    kernel = match.constants.add(match["weight"].name, weight[..., None, None])
    result = add(aten.conv2d.default, add.reshape(x, [-1, shape(x)[-1], 1, 1]), kernel, match["bias"])
    return match.after_clamp(result, lambda result: add.reshape(result, shape(match.node)))


def _is_kept_on_the_cpu(match: Match) -> bool:
    return match.editor.context.keeps_on_cpu(match.node) and layer_weights(match.node, match.constants) is not None


_ALONE = make_pass(
    Rule(list(_WITH_NUMBERS), _with_numbers),
    Rule(
        [aten.conv1d.default, aten.conv2d.default, aten.conv_transpose1d.default, aten.conv_transpose2d.input],
        _with_a_batch,
        where=lambda match: len(shape(match["input"])) < len(shape(match["weight"])),
    ),
    Rule(
        [aten.max_pool2d.default, aten.avg_pool2d.default],
        _with_a_batch,
        where=lambda match: len(shape(match.node)) == 3,
    ),
    Rule(list(_OF_IMAGES), _as_image, where=_is_a_batch_of_lines),
    Rule(
        [aten.conv2d.default, aten.conv_transpose2d.input, aten.max_pool2d.default, aten.avg_pool2d.default],
        lambda match: match.add(match.node.target, *_in_pairs(match).values()),
        where=_has_a_short_list,
    ),
    Rule(aten.avg_pool2d.default, _padded_before, where=_would_be_padded_wrongly),
    Rule(aten.conv_transpose2d.input, _without_output_padding, where=_has_output_padding),
)
_BESIDE_THE_NPU = make_pass(Rule(aten.linear.default, _linear_as_convolution, where=_is_kept_on_the_cpu))


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    if isinstance(context.options, CortexMOptions):
        return _ALONE(program, context)
    return _BESIDE_THE_NPU(program, context) if getattr(context.options, "core", None) else PassResult(program, False)
