"""Replace the huge negative number of an attention mask with one that float16 has.

In float32 a number such as -3e38 absorbs the score that it is added to, so a row that is wholly masked gets equal
weights. ``FLOAT16_MASK`` absorbs nothing, so the scores of such a row are made equal in another way. A number such as
-10,000 leaves the scores' differences in float32, and would take them in float16. So such a row's mask is raised to 0.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from etx.graph import FLOAT16_MASK, Builder, Constants, Editor, arguments, is_float, packet_name, shape

aten = torch.ops.aten
# A number below the first is a mask's. A number below the second also absorbs any score.
_HUGE, ABSORBING = -2048.0, -1e8
# Every masked score is below this, and every other score is above it.
_FLOOR = FLOAT16_MASK / 2
# These operators move or choose values, or add scores to them, so a masked place stays masked.
_CARRIERS = {
    *("full", "full_like", "new_full", "scalar_tensor", "fill", "where", "masked_fill", "triu", "tril", "add", "mul"),
    *("maximum", "max", "clamp", "clamp_min", "to", "type_as", "_to_copy", "clone", "contiguous", "alias", "detach"),
    *("reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as", "repeat", "permute", "transpose"),
    *("slice", "select", "index", "index_select", "cat", "pad", "copy", "slice_scatter", "lift_fresh_copy"),
}
_ATTENTION = aten.scaled_dot_product_attention.default


def shrink(editor: Editor) -> None:
    absorbing, shifting = dict[Node, Node](), dict[Node, Node]()
    sources = {node: number for node in editor.graph.nodes if (number := _huge_number(node, editor.constants))}
    for source, number in sources.items():
        carriers, ends = _follow(source)
        if not all(_is_softmax(end, mask) for end, mask in ends.items()):
            editor.decline(source, "its huge number is not only a softmax's mask")
        elif ends and all(map(editor.may_change, carriers)):
            if number < ABSORBING:
                absorbing |= ends
            else:
                shifting |= _additions(ends, carriers)
            sources[source] = 0
    keeps: dict[Node, Node] = {}
    for end, mask in absorbing.items():
        _level_masked_rows(end, mask, keeps)
    raised: dict[Node, Node] = {}
    for reader, mask in sorted(shifting.items()):
        raised[mask] = raised.get(mask) or _raise_masked_rows(Builder(reader), mask)
        reader.replace_input_with(mask, raised[mask])
    for source in (source for source, number in sources.items() if not number):
        _replace_number(source, editor.constants)


def _is_huge(value: Any) -> bool:
    return isinstance(value, float | int) and -math.inf < value < _HUGE and value != FLOAT16_MASK


def _huge_number(node: Node, constants: Constants) -> float:
    """Return the huge number that ``node`` brings into the graph, or 0. A table of many different ones is no mask."""
    if not is_float(node) or node.meta["val"].dtype != torch.float32:
        return 0
    if node in constants:
        found = constants[node][constants[node] < _HUGE].unique().tolist()
    else:
        found = list(arguments(node).values()) if packet_name(node) in _CARRIERS else []
    huge = [value for value in found if _is_huge(value)]
    return huge[0] if len(huge) == 1 else 0


def _follow(source: Node) -> tuple[set[Node], dict[Node, Node]]:
    """Return the nodes that carry the number, and each other reader of those with the carrier that it reads."""
    carriers, ends, waiting = {source}, dict[Node, Node](), [source]
    while waiting:
        carrier = waiting.pop()
        for user in (user for user in carrier.users if user not in carriers):
            if packet_name(user) in ("sym_size", "_assert_tensor_metadata"):
                continue
            is_scaled = packet_name(user) == "mul" and len(user.all_input_nodes) < 2
            if packet_name(user) in _CARRIERS and is_float(user) and not is_scaled:
                carriers.add(user)
                waiting.append(user)
            else:
                ends[user] = carrier
    return carriers, ends


def _is_softmax(end: Node, mask: Node) -> bool:
    if end.target is _ATTENTION:
        return [name for name, value in arguments(end).items() if value is mask] == ["attn_mask"]
    return packet_name(end) == "softmax"


def _level_masked_rows(end: Node, mask: Node, keeps: dict[Node, Node]) -> None:
    """Clamp the masked scores to one value. Attention hides its scores, so there the row's query is set to 0."""
    add = Builder(end)
    if end.target is not _ATTENTION:
        end.replace_input_with(mask, add(aten.clamp.default, mask, _FLOOR))
        return
    if mask not in keeps or keeps[mask] > end:
        highest = add(aten.sub.Tensor, add(aten.amax.default, mask, [-1], True), FLOAT16_MASK)
        keeps[mask] = add(aten.clamp.default, highest, 0.0, 1.0)
    end.update_arg(0, add(aten.mul.Tensor, end.args[0], keeps[mask]))


def _additions(ends: dict[Node, Node], carriers: set[Node]) -> dict[Node, Node]:
    """Return each attention, and each sum that only a softmax of its last axis reads, with the mask that it adds."""
    found = {end: mask for end, mask in ends.items() if end.target is _ATTENTION}
    for end, total in ((end, total) for end, total in ends.items() if end not in found):
        masks = [item for item in total.all_input_nodes if item in carriers]
        is_last = arguments(end)["dim"] in (-1, len(shape(end)) - 1)
        if total.target is aten.add.Tensor and len(total.users) == len(masks) == 1 and is_last and shape(masks[0]):
            found[total] = masks[0]
    return found


def _raise_masked_rows(add: Builder, mask: Node) -> Node:
    """The clamp keeps a row of -Inf from becoming NaN."""
    highest = add(aten.clamp.default, add(aten.amax.default, mask, [-1], True), FLOAT16_MASK)
    return add(aten.sub.Tensor, mask, highest)


def _replace_number(source: Node, constants: Constants) -> None:
    if source in constants:
        values = constants[source]
        changed = values.masked_fill((values < _HUGE) & values.isfinite(), FLOAT16_MASK)
        source.replace_all_uses_with(constants.add(source.name, changed, is_weight=False))
    else:
        source.args = tuple(FLOAT16_MASK if _is_huge(value) else value for value in source.args)
        source.kwargs = {name: FLOAT16_MASK if _is_huge(value) else value for name, value in source.kwargs.items()}
