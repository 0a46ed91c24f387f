"""``qualcomm/attention``: write attention as two matrix products and a softmax.

PyTorch's own decomposition tests every layer's scores for -Inf, which the NPU's types do not have. Here each mask is
prepared once, and a row that is masked throughout is multiplied by 0 at the end.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etx.graph import FLOAT16_MASK, Builder, Editor, arguments, is_float, keep_on_cpu, make_pass, shape, trace
from etx_plugin_qualcomm.options import Fp16Options

aten = torch.ops.aten
_LOWEST = torch.finfo(torch.float32).min


def _rewrite(editor: Editor) -> None:
    constants = editor.constants
    attentions = list(editor.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default))
    masked = FLOAT16_MASK if isinstance(editor.context.options, Fp16Options) else _LOWEST

    def constant(tensor: Tensor) -> Node:
        return constants.add("mask", tensor, is_weight=False)

    @functools.cache
    def causal(rows: int, columns: int) -> Node:
        return constant(torch.full((rows, columns), masked).triu(1))

    @functools.cache
    def prepared(mask: Node) -> tuple[Node | None, Node | None]:
        """Return what is added to the scores, and a factor of the result that is 0 for a row that is all masked."""
        add = Builder(next(node for node in attentions if mask in node.all_input_nodes))
        while _only_repeats(mask):
            mask = mask.all_input_nodes[0]
        if mask in constants:
            values = constants[mask]
            added = values.clamp_min(masked) if is_float(mask) else torch.where(values, 0.0, masked)
            has_keys = (values > -math.inf if is_float(mask) else values).any(-1, keepdim=True)
            return constant(added) if added.any() else None, None if has_keys.all() else constant(has_keys.float())
        if not is_float(mask):
            bias, ones = (
                add(aten.where.self, mask, *(constant(torch.tensor(x)) for x in pair))
                for pair in ((0.0, masked), (1.0, 0.0))
            )
            return bias, add(aten.amax.default, ones, [-1], True)
        if not _may_be_infinite(mask, editor):
            return mask, None
        highest = add(aten.amax.default, mask, [-1], True)
        is_alive = add(aten.ne.Scalar, highest, -math.inf)
        finite = add(aten.clamp.default, mask, masked)
        for node in (highest, is_alive, finite):
            keep_on_cpu(node, "it reads a mask that may hold -Inf")
        return finite, add(aten.where.self, is_alive, *(constant(torch.tensor(x)) for x in (1.0, 0.0)))

    for node in attentions:
        given = arguments(node)
        q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
        is_fixed = all(isinstance(size, int) for item in (q, k, v) for size in shape(item))
        if given["dropout_p"] or node.meta["val"].dtype != torch.float32 or not is_fixed:
            editor.decline(node, "it has dropout, another type than float32, or a size that depends on values")
        elif editor.may_change(node):
            bias, factor = (None, None) if mask is None else prepared(mask)
            bias = causal(shape(q)[-2], shape(k)[-2]) if given["is_causal"] else bias
            scale = shape(q)[-1] ** -0.5 if given["scale"] is None else given["scale"]
            editor.replace(
                node, trace(Builder(node), constants, _attend, q, k, v, bias, factor, scale, given["enable_gqa"])
            )


def _only_repeats(mask: Node) -> bool:
    """Tell whether a mask is an expansion of another, or a slice along an axis that an expansion has added."""
    if mask.target is aten.slice.Tensor:
        source, axis = mask.all_input_nodes[0], arguments(mask)["dim"]
        return source.target is aten.expand.default and source.meta["val"].stride(axis) == 0 and _only_repeats(source)
    return mask.target is aten.expand.default and bool(shape(mask.all_input_nodes[0]))


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, factor: Any, scale: float, is_grouped: bool) -> Tensor:
    if is_grouped and q.shape[-3] != k.shape[-3]:
        k, v = (
            x.unsqueeze(-3).expand(*x.shape[:-2], q.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3) for x in (k, v)
        )
    scores = (q if scale == 1 else q * scale) @ k.transpose(-1, -2)
    result = (scores if bias is None else scores + bias).softmax(-1) @ v
    return result if factor is None else result * factor


def _may_be_infinite(mask: Node, editor: Editor) -> bool:
    """Tell whether -Inf can reach an additive mask, from an input or from a constant, without passing a layer."""
    seen, waiting = {mask}, [mask]
    while waiting:
        node = waiting.pop()
        if node.op == "placeholder":
            if node not in editor.constants or editor.constants[node].isinf().any():
                return True
        elif -math.inf in [item for item in arguments(node).values() if isinstance(item, float)]:
            return True
        elif node.target not in (aten.linear.default, aten.conv2d.default, aten.matmul.default):
            waiting += (new := [item for item in node.all_input_nodes if is_float(item) and item not in seen])
            seen.update(new)
    return False


run = make_pass(_rewrite)
