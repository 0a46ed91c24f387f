"""Observe ranges as they are after a clamp.

Values that a clamp will cut off may as well saturate, so no quantization levels should be spent on them.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from etx.graph import writes
from etx.graph.nodes import arguments, short_name
from etx.steps.quantize.calibrate import range_observers

# Backends limit the ratio of a layer's scales, so a range is narrowed by at most this factor.
_MOST_NARROWING = 128
# A clamp has the same effect before and after each of these operators, as it has for a view.
_COMMUTING = {"clone", "max_pool1d", "max_pool2d", "max_pool3d", "cat", "upsample_nearest2d", "pixel_shuffle"}
_ANYTHING = (-math.inf, math.inf)


@contextlib.contextmanager
def observed_after_clamps(module: GraphModule) -> Iterator[None]:
    """Inside this context, an observer sees its values clamped if only clamps read them."""

    @functools.cache
    def needed(node: Node) -> tuple[float, float]:
        """Return the interval of values of ``node`` that its readers can tell apart."""
        ends = [through(user, node) for user in node.users] or [_ANYTHING]
        return min(low for low, _ in ends), max(high for _, high in ends)

    def through(user: Node, source: Node) -> tuple[float, float]:
        if bounds := _bounds(user):
            low, high = (min(max(end, bounds[0]), bounds[1]) for end in needed(user))
            return low, high
        is_view = (
            writes.aliased(user) is source and not writes.written(user) and short_name(user) not in ("to", "type_as")
        )
        return needed(user) if user in observers or is_view or short_name(user) in _COMMUTING else _ANYTHING

    observers, graph, added = set(range_observers(module)), module.graph, []
    for observer, ends in [(node, needed(node)) for node in reversed(graph.nodes) if node in observers]:
        if ends != _ANYTHING:
            with graph.inserting_before(observer):
                added.append(graph.call_function(clamped, (observer.args[0], *ends)))
            observer.update_arg(0, added[-1])
    module.recompile()
    yield
    for node in added:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    module.recompile()


def clamped(x: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """Clamp ``x``, but to no less than ``1 / _MOST_NARROWING`` of its largest magnitude."""
    least = float(x.detach().abs().max()) / _MOST_NARROWING if x.numel() else 0.0
    return x.clamp(low, high) if max(-low, high) >= least else x.clamp(min(low, -least * (low < 0)), max(high, least))


def _bounds(node: Node) -> tuple[float, float] | None:
    """Return the constant bounds of a clamp or a ReLU, or None for any other node."""
    name, given = short_name(node), arguments(node)
    if name in ("relu", "relu6"):
        return 0.0, 6.0 if name == "relu6" else math.inf
    if name not in ("hardtanh", "clamp", "clip", "clamp_min", "clamp_max") or len(node.all_input_nodes) > 1:
        return None
    low, high = (given.get(end, given.get(f"{end}_val")) for end in ("min", "max"))
    if isinstance(low, Node) or isinstance(high, Node):
        return None
    return -math.inf if low is None else low, math.inf if high is None else high
