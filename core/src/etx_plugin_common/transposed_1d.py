"""``common/transposed-1d``: rewrite a strided 1-D transposed convolution, as vocoders have, as one plain convolution.

A backend would run one narrow product for each offset within the stride. This is one wide product for all of them.
"""

from __future__ import annotations

import torch

from etx.graph import Match, Rule, make_pass, shape
from etx_plugin_common.conv2d import rewrite_as_2d
from etx_plugin_common.transposed import check, pair, rewrite_by_phase

aten = torch.ops.aten


def _has_whole_phases(match: Match) -> bool:
    """Otherwise the kernel would be padded with zeros, which cost time and would spread an infinity."""
    stride, is_plain = match["stride"][-1], match["groups"] == max(match["dilation"]) == 1
    is_batch = len(shape(match["input"])) == len(shape(match["weight"]))
    return is_plain and is_batch and stride > 1 and shape(match["weight"])[-1] % stride == 0


def _is_a_row(match: Match) -> bool:
    heights = (shape(node)[-2] for node in (match.node, match["input"], match["weight"]))
    return all(str(height) == "1" for height in heights) and pair(match, "stride")[0] == 1 and _has_whole_phases(match)


run = make_pass(
    Rule(aten.conv_transpose1d.default, rewrite_as_2d, where=_has_whole_phases, check=check),
    Rule(aten.conv_transpose2d.input, rewrite_by_phase, where=_is_a_row, check=check),
)
