"""``common/fold-products``: store the result of a linear that reads only constants, as DeBERTa's positions are.

``common/simplify`` leaves it if the layer also reads the input, because the program then grows. It grows here by at
most the size of the layer's weight.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Editor, constant_value, fold_constants, is_pure, make_pass, shape


@make_pass
def run(editor: Editor) -> None:
    if _store_products(editor):
        fold_constants(editor)


def _store_products(editor: Editor) -> bool:
    known, has_stored = set[Node](), False
    for node in list(editor.graph.nodes):
        is_of_constants = node.op == "call_function" and is_pure(node) and known.issuperset(node.all_input_nodes)
        if node in editor.constants or is_of_constants:
            known.add(node)
        if is_of_constants and _is_small_product(node) and editor.may_change(node):
            if (value := constant_value(node, editor.constants)) is not None:
                known.add(stored := editor.constants.add(node.name, value.detach(), is_weight=False))
                editor.replace(node, stored)
                has_stored = True
    return has_stored


def _is_small_product(node: Node) -> bool:
    if node.target is not torch.ops.aten.linear.default or any(user.op == "output" for user in node.users):
        return False
    *rows, width = shape(node.all_input_nodes[0])
    return all(isinstance(size, int) for size in rows) and torch.Size(rows).numel() <= width
