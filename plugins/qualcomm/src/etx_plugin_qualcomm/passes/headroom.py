"""``qualcomm/headroom``: double each calibrated 16-bit range, so that inputs unlike the samples are not clipped.

That costs one bit of sixteen, and a single clipped value can cost far more.
"""

from __future__ import annotations

from torch.fx import Node

from etx.graph import Editor, make_pass, op_name
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm.lowering.encodings import DEQUANTIZE, QUANTIZE, Encoding
from etx_plugin_qualcomm.lowering.pointwise import fixed_encoding

_FACTOR = 2


def _widen(editor: Editor) -> None:
    if editor.context.came_quantized:
        return
    wide = [node for node in editor.graph.nodes if op_name(node) == QUANTIZE and Encoding.of(node).high > 255]
    # The results of a sigmoid or a table cannot exceed their range, and whatever shares that must go on sharing it.
    bounded = {Encoding.of(node) for node in wide if _is_bounded(node)}
    for node in (node for node in wide if Encoding.of(node) not in bounded):
        for item in (node, *(user for user in node.users if op_name(user) == DEQUANTIZE)):
            item.update_arg(1, Encoding.of(item).scale * _FACTOR)


def _is_bounded(quantize: Node) -> bool:
    name = operators.kind(quantize.all_input_nodes[0])
    return name == "embedding" or fixed_encoding(name, Encoding.of(quantize).high) is not None


run = make_pass(_widen, functional=False)
