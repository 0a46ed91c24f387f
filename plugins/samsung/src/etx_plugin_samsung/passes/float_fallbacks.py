"""``samsung/float-fallbacks``: no conversions that serve only operators on the CPU.

ENN takes every quantize and dequantize. Of a pair with nothing of its own on either side, it makes a partition that
lacks the dequantize, or fails. The CPU cannot have them either: the phone's runner may lack their kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from etx.graph import Editor, make_pass, op_name
from etx_plugin_samsung.enn import hazards


def _is(node: Node, conversion: str) -> bool:
    return op_name(node).startswith(f"quantized_decomposed.{conversion}_per_")


def _is_on_npu(node: Node, editor: Editor) -> bool:
    return hazards.is_taken(node) and not editor.context.keeps_on_cpu(node)


def _value(node: Node, editor: Editor) -> Any:
    """That of a constant, or of conversions of one."""
    if node in editor.constants:
        return editor.constants[node]
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: _value(source, editor))
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _drop_conversions(editor: Editor) -> None:
    """A weight keeps its rounded values, as floats. An activation is no longer rounded."""
    for node in [node for node in editor.graph.nodes if _is(node, "dequantize")]:
        readers = [reader for reader in node.users if not _is_on_npu(reader, editor)]
        integers = node.all_input_nodes[0]
        source = integers.all_input_nodes[0] if _is(integers, "quantize") else integers
        if not readers:
            continue
        if source in editor.constants:
            source = editor.constants.add(f"{node.name}_float", _value(node, editor))
        elif source is integers or _is_on_npu(source, editor):
            continue
        for reader in readers:
            reader.replace_input_with(node, source)


run = make_pass(_drop_conversions, functional=False)
