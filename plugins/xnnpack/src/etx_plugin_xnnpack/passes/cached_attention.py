"""``xnnpack/cached-attention``: attention over a key-value cache as XNNPACK's matrix products.

ExecuTorch's ``custom_sdpa`` kernel works through one head at a time, on a general BLAS. Here the filled part of the
cache is copied out, and the heads that share a key become more rows of one product.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Editor, Match, Rule, make_pass, mark, op_name, same_size, shape
from etx_plugin_xnnpack.passes.views import SAME_IN_EACH_LAYER

aten = torch.ops.aten
# A causal mask is an upper limit on the scores, which falls by this for each position and crosses 0 after the query's.
_STEP = 2.0**100
# The filled part is rounded up to this many slots. XNNPACK then seldom has to plan its memory again, and a token has
# the very same sums whether it comes alone or with others.
_SLOTS_AT_ONCE = 32


@make_pass
def run(editor: Editor) -> None:
    shared: dict[Any, Node] = {}
    operators = [node.target for node in editor.graph.nodes if op_name(node) == "llama.custom_sdpa.default"]
    # A slot past the end still holds an earlier text's values. Only a float input could have made those NaN.
    inputs = [node.meta["val"] for node in editor.graph.find_nodes(op="placeholder") if _is_input(node, editor)]
    pads = not any(value.is_floating_point() for value in inputs)
    Rule(operators[:1], lambda match: _attention(match, shared, pads), check=_check)(editor)


def _is_input(node: Node, editor: Editor) -> bool:
    return node not in editor.constants and not any(user.kwargs.get("cache") is node for user in node.users)


def _check(match: Match) -> str | None:
    query, key = shape(match["query"]), shape(match["key"])
    if match["query"].meta["val"].dtype != torch.float32:
        return "it is not in float32"
    if not all(isinstance(size, int) for size in (query[0], *query[2:], *key[1:])) or not same_size(query[0], key[0]):
        return "more than its number of queries is dynamic"
    return "--keep-on-cpu names it" if match.editor.context.keeps_on_cpu(match.node) else None


def _attention(match: Match, shared: dict[Any, Node], pads: bool) -> Node:
    add, query, mask = Builder(match.node, prefer_float=True), match["query"], match["attn_mask"]
    (batch, count, heads, width), groups = shape(query), shape(query)[2] // shape(match["key"])[2]

    def once(target: Any, *args: Any, **kwargs: Any) -> Any:
        """All layers share their sizes and their positions."""
        if not any(isinstance(item, Node | list) for item in args) and target is operator.add:
            return target(*args)
        if (key := (target, repr((args, kwargs)))) not in shared:
            shared[key] = add(target, *args, **kwargs)
        return shared[key]

    start, length, limits, slots = match["start_pos"], None, None, shape(match["key"])[1]
    if mask is not None:
        mask = _repeated(once, mask, groups)
    else:
        tokens = count if isinstance(count, int) else _earlier(match.node, count) or add.size(query, 1)
        if not same_size((start.meta["val"] if isinstance(start, Node) else start) + count, slots):
            length = once(operator.add, start, tokens)
        if match["is_causal"] and not same_size(count, 1):
            if pads and isinstance(length, Node) and slots > _SLOTS_AT_ONCE:
                blocks = once(operator.floordiv, once(operator.add, length, _SLOTS_AT_ONCE - 1), _SLOTS_AT_ONCE)
                length = once(torch.sym_min, once(operator.mul, blocks, _SLOTS_AT_ONCE), slots)
            own = once(aten.add.Tensor, once(aten.arange.default, tokens, dtype=torch.float32), start)
            own = once(aten.mul.Tensor, once(aten.add.Tensor, once(aten.reshape.default, own, [-1, 1]), 0.5), _STEP)
            if slots not in shared:
                shared[slots] = match.constants.add("positions", torch.arange(slots) * _STEP)
            places = shared[slots] if length is None else add(aten.slice.Tensor, shared[slots], 0, 0, length)
            limits = add(aten.sub.Tensor, _repeated(once, own, groups), places)
            # Layers are converted one by one, which they cannot be if they share a tensor of this size.
            for node in (limits,) if length is None else (places, limits):
                mark(node, SAME_IN_EACH_LAYER)

    keys, values = (_by_head(add, match[name], length) for name in ("key", "value"))
    scale = width**-0.5 if match["scale"] is None else match["scale"]
    rows = add.reshape(add(aten.transpose.int, query, 1, 2), [batch * heads // groups, -1, width])
    scores = add(
        aten.bmm.default, rows if scale == 1 else add(aten.mul.Tensor, rows, scale), add(aten.transpose.int, keys, 1, 2)
    )
    scores = scores if limits is None else add(aten.minimum.default, scores, limits)
    weights = add(aten.softmax.int, scores if mask is None else add(aten.add.Tensor, scores, mask), -1)
    return add(aten.transpose.int, add.reshape(add(aten.bmm.default, weights, values), [batch, heads, -1, width]), 1, 2)


def _earlier(node: Node, size: torch.SymInt) -> Node | None:
    sizes = node.graph.find_nodes(op="call_function", target=aten.sym_size.int)
    return next((other for other in sizes if other < node and same_size(other.meta["val"], size)), None)


def _repeated(once: Any, rows: Node, groups: int) -> Node:
    return rows if groups == 1 else once(aten.repeat.default, rows, [groups, 1])


def _by_head(add: Builder, cache: Node, length: Any) -> Node:
    """A cache that has its heads in its batch axis needs no transpose."""
    batch, _, heads, width = shape(cache)
    filled = cache if length is None else add(aten.slice.Tensor, cache, 1, 0, length)
    filled = filled if heads == 1 else add(aten.transpose.int, filled, 1, 2)
    return add(aten.reshape.default, filled, [batch * heads, -1 if length is None else length, width])
