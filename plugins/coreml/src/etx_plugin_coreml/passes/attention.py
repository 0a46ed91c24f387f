"""``coreml/attention``: write attention as two products and a softmax.

Core ML's own attention needs iOS 18, hides its scores from the survey of float16, and gives NaN for a row that is
masked throughout. PyTorch gives zeros there. Such rows depend only on the mask, so they are found once for all layers.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import FLOAT16_MASK, Match, PassResult, Rule, drop_neutral, fold_constants, make_pass, shape, trace


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    # float16 has -inf too, but a processor that multiplies it by 0 to select a value makes NaN of it.
    lowest = FLOAT16_MASK if "coreml/float16" in context.passes else -math.inf
    masks: dict[Any, tuple[Node, Node | None]] = {}

    def rewrite(match: Match) -> Node:
        query, key, mask = match["query"], match["key"], match["attn_mask"]
        name = mask or (match["is_causal"] and str((shape(query)[-2], shape(key)[-2])))
        if name and name not in masks:
            function, sources = (_given_mask, [mask]) if mask else (_causal_mask, [query, key])
            masks[name] = trace(match.add, match.constants, function, *sources, lowest)
        scale = shape(query)[-1] ** -0.5 if match["scale"] is None else match["scale"]
        operands = query, key, match["value"], scale, match["enable_gqa"], *masks.get(name, (None, None))
        return trace(match.add, match.constants, _attend, *operands)

    result = make_pass(Rule(torch.ops.aten.scaled_dot_product_attention.default, rewrite, check=_check))(
        program, context
    )
    if not masks:
        return result
    return PassResult(make_pass(fold_constants, drop_neutral)(result.program, context).program, True, result.declined)


def _check(match: Match) -> str | None:
    if match["dropout_p"] or (match["is_causal"] and match["attn_mask"]):
        return "it has dropout, or two masks"
    if isinstance(match["scale"], Node) or not isinstance(shape(match["query"])[-1], int):
        return "its scale is dynamic"
    return None if match.node.meta["val"].dtype == torch.float32 else "it is not in float32"


def _causal_mask(query: torch.Tensor, key: torch.Tensor, lowest: float) -> tuple[torch.Tensor, None]:
    is_hidden = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
    return torch.where(is_hidden, lowest, 0.0), None


def _given_mask(mask: torch.Tensor, lowest: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what is added to the scores, and the factor of the result, which is 0 for a fully masked row."""
    is_shown = mask if mask.dtype == torch.bool else mask > -math.inf
    is_alive = is_shown.float().amax(-1, keepdim=True)
    bias = torch.where(is_shown, 0.0 if mask.dtype == torch.bool else mask, lowest)
    return (bias if math.isfinite(lowest) else torch.where(is_alive > 0, bias, 0.0)), is_alive


def _attend(query: Any, key: Any, value: Any, scale: float, is_grouped: bool, bias: Any, factor: Any) -> torch.Tensor:
    if is_grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    scores = (query if scale == 1 else query * scale) @ key.transpose(-1, -2)
    result = (scores if bias is None else scores + bias).softmax(-1) @ value
    return result if factor is None else result * factor


def _for_each_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    if x.shape[-3] in (1, heads):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)
