"""Multiply a region of the graph by a power of two, which changes no digit in float32.

A residual stream is such a region: sums and reshapes pass the factor on, the layers that write to the stream take it
into their weights, and the norms that read the stream cancel it.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    Float16Survey,
    arguments,
    fold_into_layer,
    is_float,
    layer_weights,
    packet_name,
    reached,
)
from etx_plugin_common.float16.norms import is_float32

aten = torch.ops.aten
# If all their float operands are multiplied by a positive factor, so is their result.
_PASS_IT_ON = {
    *("add", "sub", "neg", "abs", "relu", "leaky_relu", "maximum", "minimum", "sum", "mean", "amax"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "contiguous", "clone", "expand"),
    *("slice", "select", "cat", "stack", "roll"),
}
_NORMS = (aten.layer_norm.default, aten.rms_norm.default, aten.group_norm.default)
_LARGEST = torch.finfo(torch.float16).max


def rescale(survey: Float16Survey, editor: Editor) -> None:
    unfit, done = (survey.overflows | survey.underflows) - survey.unbounded, set[Node]()
    for start in sorted(node for node in unfit if node.op == "call_function"):
        if start not in done:
            region = _region(start, editor)
            done |= region
            factor = _factor(region, survey)
            if factor != 1 and _helps(region, unfit, editor) and all(map(editor.may_change, region)):
                _multiply(region, factor, editor)


def _passes_it_on(node: Node) -> bool:
    if packet_name(node) not in _PASS_IT_ON or not is_float32(node) or not is_float32(node.all_input_nodes[0]):
        return False
    return packet_name(node) not in ("add", "sub") or all(map(is_float32, node.args[:2]))


def _operands(node: Node) -> list[Node]:
    return list(filter(is_float, node.all_input_nodes)) if _passes_it_on(node) else []


def _region(start: Node, editor: Editor) -> set[Node]:
    """Return the nodes that must have the same factor as ``start``. Constants are left out, as they are copied."""

    def neighbours(node: Node) -> list[Node]:
        return [item for item in (*_operands(node), *filter(_passes_it_on, node.users)) if item not in editor.constants]

    return reached([start], neighbours)


def _factor(region: set[Node], survey: Float16Survey) -> float:
    """Return the power of two that takes the region's largest values, with their headroom, under the limit.

    A norm gives nothing back to the weights that wrote its input, so those are shrunk no more than they must be.
    """
    needed = max(survey.needed.get(node, 0) for node in region)
    is_normalized = any(user.target in _NORMS for node in region for user in node.users)
    limit = _LARGEST if is_normalized and needed > _LARGEST else _LARGEST / 64
    return 2.0 ** math.floor(math.log2(limit / needed)) if 0 < needed < 1e30 else 1


def _takes_it(node: Node, editor: Editor) -> bool:
    """Tell whether ``node`` can give its result multiplied by a factor without ever holding the plain result."""
    is_product = node.target is aten.mul.Tensor and is_float32(node.args[0])
    return _passes_it_on(node) or is_product or bool(layer_weights(node, editor.constants))


def _cancels_it(user: Node, node: Node, editor: Editor) -> bool:
    is_only_input = user.args[:1] == (node,) and node not in user.args[1:]
    return is_only_input and (user.target in _NORMS or bool(layer_weights(user, editor.constants)))


def _readers(node: Node) -> list[Node]:
    """Return the users of ``node`` that need its plain values."""
    others = (user for user in node.users if not _passes_it_on(user))
    return [user for user in others if packet_name(user) not in ("sym_size", "_assert_tensor_metadata")]


def _helps(region: set[Node], unfit: set[Node], editor: Editor) -> bool:
    """Tell whether some tensor that float16 cannot hold is then no longer computed."""
    return any(
        _takes_it(node, editor) and all(_cancels_it(user, node, editor) for user in _readers(node))
        for node in region & unfit
    )


def _multiply(region: set[Node], factor: float, editor: Editor) -> None:
    constants = editor.constants
    for node in sorted(region):
        if _passes_it_on(node):
            for operand in (item for item in _operands(node) if item in constants):
                node.replace_input_with(operand, constants.add(operand.name, constants[operand] * factor))
        elif not _takes_it(node, editor) or not _multiply_result(node, factor, editor):
            # The node keeps its plain result for the readers outside the region.
            inside = [user for user in node.users if _passes_it_on(user)]
            scaled = Builder(min(inside))(aten.mul.Tensor, node, factor) if inside else node
            for user in inside:
                user.replace_input_with(node, scaled)
            continue
        _divide_for_readers(node, factor, editor)


def _multiply_result(node: Node, factor: float, editor: Editor) -> bool:
    if node.target is not aten.mul.Tensor:
        return fold_into_layer(node, editor.constants, torch.tensor([factor]))
    node.update_arg(0, Builder(node)(aten.mul.Tensor, node.args[0], factor))
    return True


def _divide_for_readers(node: Node, factor: float, editor: Editor) -> None:
    """Take the factor out again for each reader: in its epsilon, in its weights, or with a multiplication."""
    plain, constants = None, editor.constants
    for user in sorted(_readers(node)):
        given = arguments(user)
        if not _cancels_it(user, node, editor):
            plain = plain or Builder(user)(aten.mul.Tensor, node, 1 / factor)
            user.replace_input_with(node, plain)
        elif user.target in _NORMS:
            epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
            user.args, user.kwargs = tuple((given | {"eps": epsilon * factor**2}).values()), {}
        else:
            weight = given["weight"]
            user.replace_input_with(weight, constants.add(weight.name, constants[weight] / factor))
