"""``common/attention``: write attention as two matrix products and a softmax, with no infinity in any layer.

PyTorch's own decomposition tests every layer's scores for -Inf, which an NPU's types lack or handle badly. Here each
mask is prepared once, and the result of a row that is masked throughout is multiplied by 0.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from etx.graph import (
    FLOAT16_MASK,
    Builder,
    Constants,
    Match,
    PassResult,
    Rule,
    arguments,
    drop_neutral,
    fold_constants,
    is_float,
    make_pass,
    mark,
    reached,
    shape,
    trace,
)
from etx_plugin_common.float16.masks import ABSORBING

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    import etx

aten = torch.ops.aten
# A backend must run a node with this mark in float32.
READS_INFINITY = "common/reads-infinity"
_LOWEST = torch.finfo(torch.float32).min
_LAYERS = (aten.linear.default, aten.conv2d.default, aten.matmul.default)


class _Mask(NamedTuple):
    """``bias`` is added to the scores. A factor is 1, but 0 in a row whose scores, or whose result, must not count."""

    bias: Any = None
    query_factor: Any = None
    result_factor: Any = None


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    hidden = FLOAT16_MASK if "common/float16-range" in context.passes else _LOWEST
    masks: dict[Any, _Mask] = {}

    def rewrite(match: Match) -> Node:
        query, key, given = match["query"], match["key"], match["attn_mask"]
        name: Any = _unexpanded(given) if given else match["is_causal"] and str((shape(query)[-2], shape(key)[-2]))
        if name and name not in masks:
            masks[name] = _given_mask(match, name, hidden) if given else _causal_mask(match, hidden)
        scale = shape(query)[-1] ** -0.5 if match["scale"] is None else match["scale"]
        operands = query, key, match["value"], scale, match["enable_gqa"], *masks.get(name, _Mask())
        return trace(match.add, match.constants, _attend, *operands)

    result = make_pass(Rule(aten.scaled_dot_product_attention.default, rewrite, check=_check))(program, context)
    if not masks:
        return result
    # A mask that does not depend on the inputs is worked out now, and one that hides nothing is dropped.
    return PassResult(make_pass(fold_constants, drop_neutral)(result.program, context).program, True, result.declined)


def _check(match: Match) -> str | None:
    if match["dropout_p"] or (match["is_causal"] and match["attn_mask"]):
        return "it has dropout, or two masks"
    if isinstance(match["scale"], Node) or not isinstance(shape(match["query"])[-1], int):
        return "its scale or the width of its heads is dynamic"
    return None if match.node.meta["val"].dtype == torch.float32 else "it is not in float32"


def _unexpanded(mask: Node) -> Node:
    while _only_repeats(mask):
        mask = mask.all_input_nodes[0]
    return mask


def _only_repeats(mask: Node) -> bool:
    """Tell whether a mask is an expansion of another, or a slice along an axis that an expansion has added."""
    if mask.target is aten.slice.Tensor:
        source, axis = mask.all_input_nodes[0], arguments(mask)["dim"]
        is_added = source.target is aten.expand.default and str(source.meta["val"].stride(axis)) == "0"
        return is_added and _only_repeats(source)
    return mask.target is aten.expand.default and bool(shape(mask.all_input_nodes[0]))


def _causal_mask(match: Match, hidden: float) -> _Mask:
    """A causal mask leaves each row its first column, so it needs no factor."""
    add, sizes = match.add, [shape(match[name])[-2] for name in ("query", "key")]
    if all(isinstance(size, int) for size in sizes):
        return _Mask(match.constants.add("mask", torch.full(sizes, hidden).triu(1), is_weight=False))
    rows, columns = (add(aten.arange.default, add.size(match[name], -2)) for name in ("query", "key"))
    is_shown = add(aten.le.Tensor, columns, add(aten.unsqueeze.default, rows, -1))
    return _Mask(_choose(add, match.constants, is_shown, 0.0, hidden))


def _given_mask(match: Match, mask: Node, hidden: float) -> _Mask:
    add, constants = match.add, match.constants
    if not is_float(mask):
        bias, ones = _choose(add, constants, mask, 0.0, hidden), _choose(add, constants, mask, 1.0, 0.0)
        return _Mask(bias, None, add(aten.amax.default, ones, [-1], True))
    if not (infinite := _infinite_nodes(mask, constants)):
        return _Mask(mask)
    for node in (node for node in infinite if node.op == "call_function"):
        mark(node, READS_INFINITY)

    def in_float32(*call: Any) -> Node:
        mark(node := add(*call), READS_INFINITY)
        return node

    # With the highest value of each row at 0, the clamp changes no weight that matters.
    highest = in_float32(aten.amax.default, mask, [-1], True)
    relative = in_float32(aten.sub.Tensor, mask, in_float32(aten.clamp.default, highest, _LOWEST))
    tests = (in_float32(aten.gt.Scalar, highest, limit) for limit in (ABSORBING, -math.inf))
    factors = (_choose(add, constants, test, 1.0, 0.0) for test in tests)
    return _Mask(in_float32(aten.clamp.default, relative, hidden), *factors)


def _choose(add: Builder, constants: Constants, condition: Node, *numbers: float) -> Node:
    return add(aten.where.self, condition, *(constants.add("mask", torch.tensor(x), is_weight=False) for x in numbers))


def _infinite_nodes(mask: Node, constants: Constants) -> set[Node]:
    """Return the nodes that may carry -Inf to an added mask, from an input or a constant. No layer passes it on."""

    def brings_it(node: Node) -> bool:
        if node.op == "placeholder":
            return node not in constants or bool(constants[node].isinf().any())
        return -math.inf in [item for item in arguments(node).values() if isinstance(item, float)]

    sources = reached([mask], lambda node: () if node.target in _LAYERS else filter(is_float, node.all_input_nodes))
    carriers = {node for node in sources if node.target not in _LAYERS}
    return reached(filter(brings_it, carriers), lambda node: carriers & node.users.keys())


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, is_grouped: bool, *parts: Any) -> Tensor:
    mask = _Mask(*parts)
    if is_grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    query = query if scale == 1 else query * scale
    scores = (query if mask.query_factor is None else query * mask.query_factor) @ key.transpose(-1, -2)
    result = (scores if mask.bias is None else scores + mask.bias).softmax(-1) @ value
    return result if mask.result_factor is None else result * mask.result_factor


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)
