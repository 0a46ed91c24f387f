"""``xnnpack/attention``: scaled dot-product attention in operators that XNNPACK runs.

PyTorch's own decomposition guards each softmax against fully masked rows with five operators over the whole
score matrix, all of which fall to slow portable kernels. Which rows are fully masked depends on the mask
alone, so here it is worked out once, and those rows are zeroed in the much smaller result.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import (
    Builder,
    Match,
    PassResult,
    Rule,
    drop_neutral,
    fold_constants,
    make_pass,
    same_shape,
    same_size,
    shape,
)

aten = torch.ops.aten

_OPERANDS = ("query", "key", "value")


@dataclass(frozen=True)
class _Mask:
    """``bias`` is added to the scores. ``keep``, if any, is 0 for a fully masked row and 1 for the others."""

    bias: Node
    keep: Node | None = None


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    masks: dict[Any, _Mask] = {}
    rule = Rule(
        aten.scaled_dot_product_attention.default,
        lambda match: _attention(Builder(match.node, prefer_float=True), match.arguments, masks),
        check=_check,
    )
    result = make_pass(rule, functional=False)(program, context)
    if not masks:
        return result
    # A mask that does not depend on the inputs is worked out now, and one that hides nothing is dropped.
    return dataclasses.replace(result, program=make_pass(fold_constants, drop_neutral)(result.program, context).program)


def _check(match: Match) -> str | None:
    query, key, value = (shape(match[name]) for name in _OPERANDS)
    if match["query"].meta["val"].dtype != torch.float32:
        return "it is not in float32"
    if match["dropout_p"]:
        return "it has dropout"
    if isinstance(match["scale"], Node) or not isinstance(query[-1], int):
        return "its scale or the width of its heads is dynamic"
    is_aligned = len(query) == len(key) and same_shape(key[:-2], value[:-2]) and same_shape(query[:-3], key[:-3])
    if not is_aligned or len(key) != len(value) or _groups(query, key) is None:
        return "it broadcasts its query, key or value"
    return None


def _groups(query: tuple[Any, ...], key: tuple[Any, ...]) -> int | None:
    """How many heads of the query share one head of the key."""
    if len(query) < 3 or same_size(query[-3], key[-3]):
        return 1
    if isinstance(query[-3], int) and isinstance(key[-3], int) and query[-3] % key[-3] == 0:
        return query[-3] // key[-3]
    return None


def _attention(add: Builder, given: Mapping[str, Any], masks: dict[Any, _Mask]) -> Node:
    query, key, value = (given[name] for name in _OPERANDS)
    groups = _groups(shape(query), shape(key))
    batch = math.prod(shape(key)[:-2])
    rows: list[Any] = [(query, axis) for axis in range(len(shape(query)) - 1)]

    def stacked(node: Node) -> Node:
        return add.reshape(node, [batch if isinstance(batch, int) else -1, (node, -2), (node, -1)])

    # Transposed before it is stacked, where the transpose merges with the one that split the heads.
    keys, values = stacked(add(aten.transpose.int, key, -1, -2)), stacked(value)
    # Heads that share a key become more rows of one product, so keys and values are never repeated.
    grouped: list[Any] = [(keys, 0), (query, -2) if groups == 1 else -1]
    scale = given.get("scale")
    scale = shape(query)[-1] ** -0.5 if scale is None else scale
    scaled = query if scale == 1 else add(aten.mul.Tensor, query, float(scale))
    queries = add.reshape(scaled, [*grouped, (query, -1)])
    scores = add(aten.bmm.default, queries, keys)

    mask = _mask(add, given, masks)
    if mask is not None:
        # Under dynamic shapes a reshape of the scores leaves the delegate, so it is made only when needed.
        fits = len(shape(mask.bias)) <= 2 and (groups == 1 or same_size(math.prod(shape(mask.bias)[:-1]), 1))
        scores = add(aten.add.Tensor, scores if fits else add.reshape(scores, [*rows, (key, -2)]), mask.bias)
    weights = add(aten.softmax.int, scores, -1)
    weights = add.reshape(weights, [(queries, 0), (queries, 1), (key, -2)])
    result = add.reshape(add(aten.bmm.default, weights, values), [*rows, (value, -1)])
    return add(aten.mul.Tensor, result, mask.keep) if mask and mask.keep else result


def _mask(add: Builder, given: Mapping[str, Any], masks: dict[Any, _Mask]) -> _Mask | None:
    source, query, key = given.get("attn_mask"), given["query"], given["key"]
    causal = (str(shape(query)[-2]), str(shape(key)[-2])) if given.get("is_causal") else None
    if source is None and causal is None:
        return None
    source = source and _narrowest(source)
    name = (source and _expression(source), causal)
    if name not in masks:
        bias: Any = source and _additive(add, source)
        if causal:
            rows, columns = (add(aten.arange.default, add.size(node, -2)) for node in (query, key))
            triangle = _additive(add, add(aten.le.Tensor, columns, add(aten.unsqueeze.default, rows, -1)))
            bias = triangle if bias is None else add(aten.add.Tensor, bias, triangle)
        # A causal mask alone leaves each row its first column.
        masks[name] = _Mask(bias) if source is None else _guarded(add, bias)
    return masks[name]


def _expression(node: Node, depth: int = 12) -> Any:
    """Equal for nodes that compute the same thing: a model may derive its mask anew in each layer."""
    tags = getattr(node.target, "tags", None)
    if not depth or tags is None or torch.Tag.nondeterministic_seeded in tags or len(node.all_input_nodes) > 3:
        return node
    parts: list[Any] = []
    arguments = torch.fx.map_arg((node.args, node.kwargs), lambda source: parts.append(_expression(source, depth - 1)))
    return node.target, repr(arguments), tuple(parts)


def _narrowest(mask: Node) -> Node:
    """The mask before it was expanded or aliased: the addition broadcasts it for nothing."""
    while mask.target in (aten.expand.default, aten.alias.default, aten.contiguous.default, aten.slice.Tensor):
        source = mask.all_input_nodes[0]
        if not shape(source) or (
            mask.target is aten.slice.Tensor and not all(map(same_size, shape(source), shape(mask)))
        ):
            break
        mask = source
    return mask


def _additive(add: Builder, mask: Node) -> Node:
    sizes = shape(mask)
    if len(sizes) > 2 and all(same_size(size, 1) for size in sizes[:-2]):
        mask = add(aten.squeeze.dims, mask, list(range(len(sizes) - 2)))
    if mask.meta["val"].dtype != torch.bool:
        return mask
    zero, minus_infinity = (add(aten.full.default, [1], value, dtype=torch.float32) for value in (0.0, -math.inf))
    return add(aten.where.self, mask, zero, minus_infinity)


def _guarded(add: Builder, bias: Node) -> _Mask:
    """PyTorch gives zeros for a row that is -inf throughout, where a plain softmax gives NaN."""
    alive = add(aten.ne.Scalar, add(aten.amax.default, bias, [-1], True), -math.inf)
    finite = add(aten.where.self, alive, bias, add(aten.full.default, [1], 0.0, dtype=torch.float32))
    return _Mask(finite, add(aten.to.dtype, alive, torch.float32))
