"""Read how a graph rounds its activations: to a calibrated range, or dynamically to each row's own range."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from etx.graph import arguments, op_name
from etx_plugin_common.simulation.grids import PER_TENSOR

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DYNAMIC = {
    "quantized_decomposed.dequantize_per_tensor.tensor": "quantized_decomposed.quantize_per_tensor.tensor",
    "torchao.dequantize_affine.default": "torchao.quantize_affine.default",
}


@dataclass(eq=False)
class Range:
    """One activation range. Tensors to which the backend gave the same scale and zero point must keep sharing it.

    ``scale`` is None for a dynamic range. ``nodes`` are its dequantize nodes. A pass sets ``factor``, by which the
    scale will be multiplied.
    """

    low: int
    high: int
    scale: float | None = None
    zero: int = 0
    nodes: list[Node] = field(default_factory=list)
    factor: float = 1.0
    is_adjustable: bool = False

    @property
    def ends(self) -> tuple[float, float]:
        step = (self.scale or 0.0) * self.factor
        return (self.low - self.zero) * step, (self.high - self.zero) * step

    def round(self, x: torch.Tensor, factor: float = 1.0) -> torch.Tensor:
        if self.scale is not None:
            step = self.scale * self.factor * factor
            return (x / step).round_().clamp_(self.low - self.zero, self.high - self.zero).mul_(step)
        if not x.numel():
            return x
        width = x.amax(-1, keepdim=True).clamp_min(0) - x.amin(-1, keepdim=True).clamp_max(0)
        steps = (width / (self.high - self.low)).clamp_min(torch.finfo(torch.float32).tiny)
        return (x / steps).round_().mul_(steps)

    def write(self) -> None:
        if self.scale is not None and self.factor != 1:
            scale = float(torch.tensor(self.scale * self.factor))  # Round it to float32.
            for node in self.nodes:
                for part in (node, node.all_input_nodes[0]):
                    part.update_arg(1, scale)


def unrounded(node: Node) -> Node:
    """Return the node whose value is quantized and then dequantized by ``node``."""
    return arguments(node.all_input_nodes[0]).get("input", node)


def find(graph: Graph) -> dict[Node, Range]:
    """Return the range of each dequantize node that directly follows its quantize node."""
    found, static, other_scales = dict[Node, Range](), dict[tuple[float, ...], Range](), set[float]()
    for node in graph.nodes:
        name, given = op_name(node), arguments(node)
        if name != PER_TENSOR and name not in _DYNAMIC:
            continue
        before = given["input"]
        if name == PER_TENSOR and op_name(before) == _QUANTIZE and before.args[1:5] == node.args[1:5]:
            scale, zero, low, high = key = node.args[1:5]
            found[node] = static.setdefault(key, Range(low, high, scale, zero))
            found[node].nodes.append(node)
        elif name == PER_TENSOR:
            other_scales.add(given["scale"])
        elif op_name(before) == _DYNAMIC[name] and op_name(arguments(before)["scale"]) == "getitem":
            low, high = given["quant_min"], given["quant_max"]
            found[node] = Range(-128 if low is None else low, 127 if high is None else high, nodes=[node])
    for item in static.values():
        is_whole = all(user in item.nodes for node in item.nodes for user in node.all_input_nodes[0].users)
        # Unsigned 16 bits gain nothing from a narrower range, and would lose the room that their backend has left.
        item.is_adjustable = is_whole and item.scale not in other_scales and item.high < 2**15
    return found
