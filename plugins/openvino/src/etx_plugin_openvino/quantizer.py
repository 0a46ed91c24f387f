"""int8 for the layers that have weights. Everything between them stays float, and OpenVINO fuses it into them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
from torchao.quantization.pt2e.quantizer import Quantizer as Base

from etx.graph import arguments, prefers_float, shape

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding)
# Without VNNI, two products of a uint8 and a weight are added in 16 bits: 255 * (64 + 64) is the most that fits.
LARGEST_WEIGHT = 64


def _by_rows(largest: int) -> QuantizationSpec:
    observer = pt2e.PerChannelMinMaxObserver.with_args(eps=2**-40)
    return QuantizationSpec(torch.int8, observer, -largest, largest, torch.per_channel_symmetric, ch_axis=0)


class Quantizer(Base):
    def __init__(self, *, tables: bool) -> None:
        super().__init__()
        self._tables = tables

    def annotate(self, model: GraphModule) -> GraphModule:
        weight, table = _by_rows(LARGEST_WEIGHT), _by_rows(127)
        observer = pt2e.HistogramObserver.with_args(eps=2**-20)
        calibrated = QuantizationSpec(torch.uint8, observer, 0, 255, torch.per_tensor_affine)
        as_it_runs = QuantizationSpec(
            torch.int8,
            pt2e.PlaceholderObserver.with_args(eps=2**-40),
            -128,
            127,
            torch.per_tensor_affine,
            is_dynamic=True,
        )
        for node in model.graph.nodes:
            given = arguments(node)
            if not _has_weights(given.get("weight")) or prefers_float(node):
                continue
            if node.target in _CONVOLUTIONS:
                _annotate(node, {given["input"]: calibrated, given["weight"]: weight})
            elif node.target is aten.linear.default:
                _annotate(node, {given["input"]: as_it_runs, given["weight"]: weight})
            elif node.target is aten.embedding.default and self._tables and min(shape(given["weight"])) >= 16:
                _annotate(node, {given["weight"]: table})
        return model

    def validate(self, model: GraphModule) -> None:
        """Any graph will do."""


def _has_weights(node: Any) -> bool:
    if not isinstance(node, Node) or node.op != "get_attr":
        return False
    return node.meta["val"].dtype == torch.float32 and len(shape(node)) > 1


def _annotate(node: Node, specs: dict[Node, QuantizationSpec]) -> None:
    node.meta["quantization_annotation"] = QuantizationAnnotation(specs, _annotated=True)
