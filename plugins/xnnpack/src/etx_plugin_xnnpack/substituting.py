"""Replace operators that would fall to a slow portable kernel with functions of operators that XNNPACK runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Match, Rule, is_pointwise, is_tensor, op_name, packet_name, permutation, shape, trace

# It takes the operator's arguments, and returns None for those that it leaves alone.
Substitute = Callable[..., Any]
_IMAGE_LAYERS = ("conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d", "upsample_bilinear2d", "batch_norm")


def rule(table: Mapping[Any, Substitute], where: Callable[[Match], object] = lambda match: True) -> Rule:
    """Return a rule for the operators in ``table``. It takes only float32 calls that XNNPACK could then run."""
    return Rule(list(table), functools.partial(_substitute, table), where=lambda m: _is_for_xnnpack(m) and where(m))


def _is_for_xnnpack(match: Match) -> bool:
    node, sources = match.node, list(filter(is_tensor, match.node.all_input_nodes))
    if (
        not sources
        or match.editor.context.keeps_on_cpu(node)
        or match.arguments.get("dtype") not in (None, torch.float32)
    ):
        return False
    if "dequantize" in op_name(sources[0]) and any("quantize" in op_name(user) for user in node.users):
        return False  # It runs on integers.
    first = node.meta["val"] if is_tensor(node) else node.meta["val"][0]
    choices = [match.arguments.get(name) for name in ("mask", "condition", "index")]
    values = [first, *(source.meta["val"] for source in sources if source not in choices)]
    return all(x.dtype == torch.float32 for x in values) and bool(shape(sources[0])) and _is_never_empty(first)


def _is_never_empty(value: torch.Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return all(statically_known_true(size > 0) for size in value.shape)


def _substitute(table: Mapping[Any, Substitute], match: Match) -> Node | None:
    result = trace(match.add, match.constants, table[match.node.target], *match.arguments.values())
    if result is None or is_tensor(match.node):
        return result
    used = [user for user in match.node.users if user.users and user.target is operator.getitem]
    for user in used if all(result[user.args[1]] is not None for user in used) else ():
        match.editor.replace(user, result[user.args[1]])
    return None


def has_fixed_sizes(match: Match) -> bool:
    tensors = filter(is_tensor, (match.node, *match.node.all_input_nodes))
    is_fixed = all(isinstance(size, int) and size > 0 for node in tensors for size in shape(node))
    return is_fixed and all(map(is_tensor, match.node.all_input_nodes))


def is_channels_last(node: Any, depth: int = 8) -> bool:
    """Tell whether XNNPACK holds an image with its channels last, as it does from a convolution on."""
    if not is_tensor(node) or len(shape(node)) != 4 or node.op != "call_function" or not depth:
        return False
    if packet_name(node) in _IMAGE_LAYERS or permutation(node) == [0, 3, 1, 2]:
        return True
    keeps_layout = is_pointwise(node) or packet_name(node) in ("cat", "slice", "dequantize_per_tensor")
    return keeps_layout and any(is_channels_last(source, depth - 1) for source in node.all_input_nodes[:2])
