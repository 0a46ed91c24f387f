"""Replace ``empty`` operators with ``zeros`` where the Edge dialect cannot represent them.

In ExecuTorch 1.5, ``empty`` would fix a dynamic axis, and ``empty_like`` becomes an operator that has no kernel.
"""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.node import Target

from etx.graph.builder import Builder
from etx.graph.nodes import shape
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall

aten = torch.ops.aten
_ZEROS: dict[Target, Target] = {
    aten.empty.memory_format: aten.zeros.default,
    aten.new_empty.default: aten.new_zeros.default,
    aten.empty_like.default: aten.zeros_like.default,
}


def _needs_zeros(node: Node) -> bool:
    return node.target is aten.empty_like.default or not all(isinstance(size, int) for size in shape(node))


def _replace(call: CapturedCall) -> Node:
    kwargs = {key: value for key, value in call.node.kwargs.items() if key != "memory_format"}
    return Builder(call.node)(_ZEROS[call.node.target], *call.node.args, **kwargs)


REWRITE = CaptureRewrite(list(_ZEROS), _replace, where=_needs_zeros)
