"""``openvino/attention``: masks as OpenVINO's fused attention takes them.

It would make a boolean mask additive in each layer. A row that is masked throughout gives NaN there, and zeros in
PyTorch.
"""

from __future__ import annotations

import functools
import math

import torch
from torch.fx import Node

from etx.graph import Builder, Editor, arguments, get_mark, make_pass, mark
from etx_plugin_openvino import _compat

aten = torch.ops.aten
_PREPARED = "openvino_prepared"


def is_prepared(node: Node) -> bool:
    """Whether this pass has been over an attention. If not, it is to be decomposed."""
    return bool(get_mark(node, _PREPARED))


def _guard_masks(editor: Editor) -> None:
    attentions = editor.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)

    @functools.cache
    def guarded(mask: Node) -> tuple[Node, Node]:
        """What is added to the scores, and the factor of the result: 0 for a fully masked row."""
        add = Builder(next(node for node in attentions if mask in node.all_input_nodes))
        zero, lowest = (editor.constants.add("mask", torch.tensor([x]), is_weight=False) for x in (0.0, -math.inf))
        bias = add(aten.where.self, mask, zero, lowest) if mask.meta["val"].dtype == torch.bool else mask
        is_alive = add(aten.any.dim, add(aten.ne.Tensor, bias, lowest), -1, True)
        return add(aten.where.self, is_alive, bias, zero), add(_compat.ATEN_CAST, is_alive, dtype=torch.float32)

    for node in list(attentions):
        if node.meta["val"].dtype != torch.float32 or not editor.may_change(node):
            continue
        add, given = Builder(node), arguments(node)
        operands = [given.pop(name) for name in ("query", "key", "value")]
        bias, factor = (None, None) if given["attn_mask"] is None else guarded(given["attn_mask"])
        result = add(node.target, *operands, **given | {"attn_mask": bias})
        mark(result, _PREPARED)
        # Each tracing may lay the result out in another way, and a view of it would then fail.
        result = add(aten.clone.default, result, memory_format=torch.contiguous_format)
        editor.replace(node, result if factor is None else add(aten.mul.Tensor, result, factor))


run = make_pass(_guard_masks, functional=False)
