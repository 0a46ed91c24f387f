"""XNNPACK's PT2E quantizer, kept away from the values that it would ruin."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from etx.graph import op_name, prefer_float, prefers_dynamic, prefers_float, shape
from etx_plugin_xnnpack.fragile import fragile_nodes, residual_writers

aten = torch.ops.aten
_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor)


class Quantizer(XNNPACKQuantizer):
    """With ``linear_bits``, it takes linears alone: at 4 bits, only those of even width."""

    def __init__(self, *, dynamic: bool, per_channel: bool, qat: bool, linear_bits: int | None = None) -> None:
        super().__init__()
        self._dynamic, self._qat = dynamic, qat
        config = functools.partial(_config, per_channel, qat, dynamic)
        self.set_filter_function(_has_even_width if linear_bits == 4 else _may_quantize)
        if linear_bits == 4:
            self.set_operator_type(aten.linear.default, config(weight_qmin=-8, weight_qmax=7))
        elif linear_bits:
            self.set_operator_type(aten.linear.default, config())
        else:
            self.set_global(config())

    def annotate(self, model: GraphModule) -> GraphModule:
        # The patterns with a batch norm take seconds to trace, and outside training theirs has been folded away.
        has_norm = self._qat and any("batch_norm" in str(node.target) for node in model.graph.nodes)
        self.SUPPORTED_PATTERNS = [
            pattern for pattern in XNNPACKQuantizer.SUPPORTED_PATTERNS if has_norm or "_bn" not in pattern.name
        ]
        # ExecuTorch does not ask the filter about a cat.
        joins = [node for node in model.graph.nodes if node.target is aten.cat.default and not _may_quantize(node)]
        with _hidden(joins), _untied(model.graph):
            return super().annotate(model)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Turn scalars into tensors, which can be quantized, but only in float32 arithmetic that will be.

        ExecuTorch 1.5.1 does it to every add and mul, which makes floats of indices.
        """
        if self._dynamic:
            return model
        # Only the arithmetic: an activation that is refused would take its convolution with it.
        for node in fragile_nodes(model):
            if str(node.target).startswith(("aten.add", "aten.mul", "aten.cat")):
                prefer_float(node)
        with _hidden(node for node in model.graph.nodes if node.target in _ARITHMETIC and not _may_quantize(node)):
            model = super().transform_for_annotation(model)
        model.recompile()
        return model


class ResidualQuantizer(Quantizer):
    """For the static recipes: a linear that writes to a residual stream, or has no known range, is dynamic."""

    def __init__(self, *, qat: bool) -> None:
        super().__init__(dynamic=True, per_channel=True, qat=qat, linear_bits=8)

    def annotate(self, model: GraphModule) -> GraphModule:
        writers = residual_writers(model)
        self.set_filter_function(lambda node: node in writers or (prefers_dynamic(node) and not prefers_float(node)))
        return super().annotate(model)


@contextlib.contextmanager
def _hidden(nodes: Iterable[Node]) -> Iterator[None]:
    targets = {node: node.target for node in nodes}
    for node in targets:
        node.target = aten.sub.Tensor  # Any operator that the base class passes over.
    yield
    for node, target in targets.items():
        node.target = target


@contextlib.contextmanager
def _untied(graph: Graph) -> Iterator[None]:
    """ExecuTorch takes only the first call of a convolution, and a detector calls its head on each level."""
    copies = []
    for layer in (node for node in graph.nodes if op_name(node).startswith("aten.conv")):
        for weight in (node for node in layer.all_input_nodes[1:] if node.op == "get_attr" and len(node.users) > 1):
            with graph.inserting_before(layer):
                layer.replace_input_with(weight, copy := graph.node_copy(weight))
            copies.append((layer, weight, copy))
    yield
    for layer, weight, copy in copies:
        layer.replace_input_with(copy, weight)
        graph.erase_node(copy)
        if (annotation := layer.meta.get(Q_ANNOTATION_KEY)) and copy in annotation.input_qspec_map:
            annotation.input_qspec_map[weight] = annotation.input_qspec_map.pop(copy)


def _config(per_channel: bool, qat: bool, dynamic: bool, **limits: int) -> Any:
    """ExecuTorch's smallest step, 2^-12, keeps an int32 bias in range. With a float bias it ruins small weights."""
    config = get_symmetric_quantization_config(per_channel, qat, dynamic, **limits)
    if not dynamic:
        return config
    usual = config.weight.observer_or_fake_quant_ctr.p
    observer = usual.func.with_args(**usual.keywords | {"eps": 2**-40})
    return dataclasses.replace(config, weight=dataclasses.replace(config.weight, observer_or_fake_quant_ctr=observer))


def _has_even_width(node: Node) -> bool:
    """ExecuTorch packs two weights in a byte, and computes wrongly when a row ends in the middle of one."""
    return _may_quantize(node) and (
        node.target is not aten.linear.default or shape(node.all_input_nodes[1])[1] % 2 == 0
    )


def _may_quantize(node: Node) -> bool:
    if node.op != "call_function":
        return True
    if node.target in (*_ARITHMETIC, aten.cat.default):
        values = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
        if not all(isinstance(value, torch.Tensor) and value.dtype == torch.float32 for value in values):
            return False
    return not prefers_float(node)
