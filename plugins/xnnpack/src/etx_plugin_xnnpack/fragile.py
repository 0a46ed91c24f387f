"""Find the arithmetic that static quantization would ruin.

Between one weighted layer and the next lies a stretch of other operators. In a convolutional network it holds additions
and activations, which are fine in int8. In a transformer it holds masks, whose huge values would take the whole range;
the residual stream before a norm, with its outliers; or the middle of a formula such as GELU's cube. In a detector it
holds the coordinates of the chosen boxes, for which 256 values are too few.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

_WEIGHTED = ("aten.linear.", "aten.conv")
_FRAGILE = {
    *("layer_norm", "native_layer_norm", "rms_norm", "group_norm", "instance_norm", "linalg_vector_norm", "rsqrt"),
    *("softmax", "_softmax", "log_softmax", "scaled_dot_product_attention", "where", "masked_fill", "masked_fill_"),
    *("pow", "erf", "exp", "log", "reciprocal", "cumsum"),
}
_HUGE = 1e4


def fragile_nodes(model: GraphModule) -> set[Node]:
    """Every node in a stretch that holds a range-sensitive operator."""
    found = {node for node in model.graph.nodes if _is_in_a_stretch(node) and _is_range_sensitive(node)}
    waiting = list(found)
    while waiting:
        node = waiting.pop()
        for other in (*node.all_input_nodes, *node.users):
            if other not in found and _is_in_a_stretch(other):
                found.add(other)
                waiting.append(other)
    return found


def _values(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, torch.Tensor)]


def _is_in_a_stretch(node: Node) -> bool:
    is_float = any(value.is_floating_point() for value in _values(node))
    return node.op == "call_function" and is_float and not str(node.target).startswith(_WEIGHTED)


def _is_range_sensitive(node: Node) -> bool:
    is_made_from_integers = any(
        not value.is_floating_point() for source in node.all_input_nodes for value in _values(source)
    )
    has_huge_scalar = any(isinstance(arg, int | float) and abs(arg) >= _HUGE for arg in node.args[1:2])
    name = str(node.target).removeprefix("aten.").partition(".")[0]
    is_mask = is_made_from_integers and name in ("to", "_to_copy", "type_as", "mul")
    # One step would swallow the epsilon that keeps a computed divisor from 0.
    is_ratio = name in ("div", "div_") and any(map(_is_in_a_stretch, node.all_input_nodes[1:]))
    return name in _FRAGILE or is_mask or has_huge_scalar or is_ratio or _picks_rows(node)


def _picks_rows(node: Node) -> bool:
    """By indices that are computed, as those of the best scores are."""
    is_indexing = str(node.target).startswith(("aten.index.", "aten.index_select.", "aten.gather."))
    return is_indexing and any(source.op == "call_function" for source in node.all_input_nodes[1:])


def residual_writers(model: GraphModule) -> set[Node]:
    """The linears whose results are added to a fragile stretch, or have rows picked from them.

    In a transformer, a few of those values are a hundred times the rest, and one range for all would erase the rest.
    """
    fragile, found = fragile_nodes(model), set()
    for linear in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        node = linear
        while len(node.users) == 1 and (node := next(iter(node.users))) in fragile:
            if sum(source.op != "get_attr" and bool(_values(source)) for source in node.all_input_nodes) > 1:
                if str(node.target).startswith(("aten.add.", "aten.add_.")) or _picks_rows(node):
                    found.add(linear)
                break
    return found
