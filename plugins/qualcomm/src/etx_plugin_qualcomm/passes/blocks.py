"""``qualcomm/blocks``: give each block of an int4 weight a scale that the NPU can store.

The NPU has one float scale for each row, and multiplies it for each block by an integer from 1 to 16.
"""

from __future__ import annotations

import functools

from torch.fx import Node

from etx.graph import Editor, arguments, make_pass, op_name
from etx_plugin_qualcomm.lowering.layers import BLOCK_STEPS


def _round_scales(editor: Editor) -> None:
    constants = editor.constants

    @functools.cache
    def storable(codes: Node, scale: Node, low: int, high: int) -> tuple[Node, Node]:
        old = constants[scale].float().reshape(len(constants[codes]), -1)
        unit = old.amax(1, keepdim=True) / BLOCK_STEPS
        new = (old / unit).round().clamp_min(1) * unit
        # Most scales change so little that their codes, which were fitted together, stay the same.
        steps = (constants[codes].unflatten(1, (old.shape[1], -1)) * (old / new)[..., None]).round().clamp(low, high)
        rounded = constants.add(codes.name, steps.flatten(1).to(constants[codes].dtype))
        return rounded, constants.add(scale.name, new.reshape(constants[scale].shape), is_weight=False)

    for node in list(editor.graph.nodes):
        given = arguments(node)
        if op_name(node) == "torchao.dequantize_affine.default" and not editor.context.came_quantized:
            codes, scale = storable(given["input"], given["scale"], given["quant_min"], given["quant_max"])
            node.replace_input_with(given["input"], codes)
            node.replace_input_with(given["scale"], scale)


run = make_pass(_round_scales, functional=False)
