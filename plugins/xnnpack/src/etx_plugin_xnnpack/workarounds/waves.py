"""``xnnpack/waves``: bound the argument of a sine or a cosine. Beyond 2²⁶, XNNPACK's are not even between -1 and 1.

Neighbouring float32 numbers are 4 apart at the bound, so a larger argument that was computed has no phase to lose.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Match, Rule, make_pass
from etx_plugin_xnnpack._compat import edge

_LARGEST = 2.0**25


def _bound(match: Match) -> Node:
    return match.add(match.node.target, match.add(edge.clamp.default, match["self"], -_LARGEST, _LARGEST))


def _is_delegated(match: Match) -> bool:
    return match["self"].meta["val"].dtype == torch.float32 and not match.editor.context.keeps_on_cpu(match.node)


run = make_pass(
    Rule([torch.ops.aten.sin.default, torch.ops.aten.cos.default], _bound, where=_is_delegated), functional=False
)
