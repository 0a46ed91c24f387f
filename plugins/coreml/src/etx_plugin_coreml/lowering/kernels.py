"""Round a convolution's kernels to float16 so that the errors of each add up to almost nothing.

Neighbouring pixels are alike, so it is mostly the sum of a kernel's errors that reaches the result.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from etx.graph import arguments
from etx_plugin_coreml.lowering import nodes
from etx_plugin_coreml.lowering.translation import Subgraph

_STEPS = 3


def rounded(graph: Subgraph, in_float16: Collection[str]) -> dict[Node, torch.Tensor]:
    """Return the graph's constants, with the kernels that only the nodes named ``in_float16`` read already rounded."""

    def is_kernel(node: Node, value: torch.Tensor) -> bool:
        readers = (x.name in in_float16 and arguments(x).get("weight") is node for x in node.users)
        is_convolved = all(nodes.kind(user) == "convolution" for user in node.users)
        return is_convolved and all(readers) and value.dim() > 2 and value[0, 0].numel() > 1

    return {node: _rounded(value) if is_kernel(node, value) else value for node, value in graph.constants.items()}


def _rounded(weight: torch.Tensor) -> torch.Tensor:
    """Each step spreads a kernel's error over its weights. The small ones have finer steps, and so absorb it."""
    exact = weight.flatten(2)
    near = exact.half().float()
    for _ in range(_STEPS):
        near = (near + (exact - near).mean(-1, keepdim=True)).half().float()
    return near.reshape(weight.shape)
