"""These marks tell the quantizer and the partitioner how precise an operator is. They survive retracing."""

from __future__ import annotations

from torch.fx import Node

from etx.graph import get_mark, mark, prefers_float

_WIDE, _IN_FLOAT = "qualcomm_wide", "qualcomm_in_float"


def widen(node: Node) -> None:
    """Give ``node`` 16-bit activations, also in the int8 recipe."""
    mark(node, _WIDE)


def is_wide(node: Node) -> bool:
    """Tell whether ``node`` was widened, or another pass has marked it as inaccurate in integers."""
    return get_mark(node, _WIDE) or prefers_float(node)


def leave_in_float(node: Node) -> None:
    """Record that ``node`` is not quantized. Between two quantized operators, the graph alone would not show it."""
    mark(node, _IN_FLOAT)


def is_in_float(node: Node) -> bool:
    return bool(get_mark(node, _IN_FLOAT))
