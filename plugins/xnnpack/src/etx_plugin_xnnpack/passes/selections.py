"""``xnnpack/selections``: layers inside the delegate, even if their rows were selected by value and may be none.

XNNPACK takes no empty tensor, which would leave a detector's whole second stage to portable kernels. So the first of
those layers gets one more row, of zeros, and that row is dropped after the last.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etx.graph import Builder, Editor, is_pointwise, is_tensor, make_pass, packet_name, same_size, shape

aten = torch.ops.aten
_LAYERS = ("linear", "conv1d", "conv2d", "conv_transpose2d")
# These treat each row by itself too, if they keep the number of rows.
_ROW_BY_ROW = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d", "flatten", "batch_norm")


def _may_have_no_rows(node: Any) -> bool:
    if not is_tensor(node) or len(shape(node)) < 2 or node.meta["val"].dtype != torch.float32:
        return False
    rows, *others = shape(node)
    return not statically_known_true(rows > 0) and not isinstance(rows, int) and all(isinstance(n, int) for n in others)


@make_pass
def run(editor: Editor) -> None:
    # The form with one more row, for each node that has one.
    longer: dict[Node, Node] = {}
    for node in filter(_may_have_no_rows, list(editor.graph.nodes)):
        sources = [source for source in node.all_input_nodes if source not in editor.constants]
        if node.op != "call_function" or not sources or editor.context.keeps_on_cpu(node):
            continue
        if not all(_may_have_no_rows(source) and same_size(shape(source)[0], shape(node)[0]) for source in sources):
            continue
        add, is_layer = Builder(node), packet_name(node) in _LAYERS and sources == [node.args[0]]
        if is_layer and sources[0] not in longer:
            longer[sources[0]] = add(
                aten.constant_pad_nd.default, sources[0], [0, 0] * (len(shape(sources[0])) - 1) + [0, 1]
            )
        is_row_by_row = is_layer or is_pointwise(node) or packet_name(node) in _ROW_BY_ROW
        if is_row_by_row and all(source in longer and len(shape(source)) >= len(shape(node)) for source in sources):
            if editor.may_change(node):
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: longer.get(source, source))
                result = add(node.target, *args, **kwargs)
                shorter = add(aten.slice.Tensor, result, 0, 0, -1)
                longer[shorter] = result
                editor.replace(node, shorter)
