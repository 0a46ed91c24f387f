"""``xnnpack/transposes``: transposes moved together and merged, so that most of them cancel.

XNNPACK's convolutions take channels last, and ExecuTorch converts to that layout as it lowers. With this pass on,
those conversions are merged with the model's own transposes too, in ``layouts.py``.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import (
    Builder,
    Editor,
    is_pointwise,
    is_tensor,
    make_pass,
    permutation,
    shape,
)

aten = torch.ops.aten
_TO_CHANNELS_FIRST = [0, 3, 1, 2]


@make_pass
def run(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if (order := permutation(node)) is not None:
            source: Any = node.args[0]
            if (earlier := permutation(source)) is not None:
                order, source = [earlier[axis] for axis in order], source.args[0]
            if order == sorted(order):
                editor.replace(node, source)
            elif source is not node.args[0]:
                editor.replace(node, Builder(node)(aten.permute.default, source, order))
        elif node.op == "call_function" and is_tensor(node) and is_pointwise(node):
            _move_past(node, editor)


def _move_past(node: Node, editor: Editor) -> None:
    """``f(permute(a), permute(b))`` as ``permute(f(a, b))``: next to the convolution, where it cancels."""
    constants = editor.constants
    tensors = [source for source in node.all_input_nodes if is_tensor(source) and source not in constants]
    if any(permutation(source) != _TO_CHANNELS_FIRST for source in tensors):
        return
    if len(shape(node)) != 4 or not any(len(source.users) == 1 for source in tensors):
        return

    def before(source: Node) -> Any:
        if source in constants and constants[source].numel() > 1:
            value = constants[source][(None,) * (4 - constants[source].dim())]
            return constants.add(source.name, value.permute(0, 2, 3, 1))
        return source.args[0] if source in tensors else source

    add = Builder(node)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), before)
    editor.replace(node, add(aten.permute.default, add(node.target, *args, **kwargs), _TO_CHANNELS_FIRST))
