"""Choose the integers of each operator that the NPU runs: int8 or int4 weights, and 8-bit or 16-bit activations.

Biases and other constant operands stay floats here. Lowering rounds them, when their operator's scales are final.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from etx.graph import aliased, arguments, is_float, packet_name, shape, stays_on_cpu, written
from etx_plugin_qualcomm import _compat, operators
from etx_plugin_qualcomm.options import Soc
from etx_plugin_qualcomm.quantization import marks, masks, observers

_ANNOTATION = "quantization_annotation"
# The default would round the scale of small values up, and lose them.
_SMALLEST_SCALE = 2**-32
_OBSERVER = MinMaxObserver.with_args(eps=_SMALLEST_SCALE)
_WIDE_OBSERVER = observers.WideObserver.with_args(eps=_SMALLEST_SCALE)
_BY_CHANNEL = PerChannelMinMaxObserver.with_args(eps=_SMALLEST_SCALE)
_NARROW = QuantizationSpec(torch.uint8, _OBSERVER, 0, 255, torch.per_tensor_affine)
# torch has no arithmetic for uint16, so int32 holds its codes.
_WIDE = QuantizationSpec(torch.int32, _WIDE_OBSERVER, 0, 65535, torch.per_tensor_affine)
_SYMMETRIC = QuantizationSpec(torch.int16, _WIDE_OBSERVER, -32767, 32767, torch.per_tensor_symmetric)
# A table of fewer elements has 16 bits, which costs little room.
_LARGE_TABLE = 1 << 16


def is_large_table(sizes: Sequence[int]) -> bool:
    """Tell whether an embedding table gets 8 bits. One with a single column holds the sizes of another's rows."""
    return math.prod(sizes) >= _LARGE_TABLE and sizes[-1] > 1


class QualcommQuantizer(Quantizer):
    """With ``is_int8`` an operator has 8-bit activations unless it needs 16. ``block_size`` puts linears in int4."""

    def __init__(self, soc: Soc, is_int8: bool, block_size: int | None = None) -> None:
        super().__init__()
        self._soc, self._is_int8, self._block_size = soc, is_int8, block_size

    def widen(self, node: Node) -> bool:
        """Give ``node`` 16 bits in the next annotation, and tell whether it had 8. etx tries this before float."""
        gains = self._is_int8 and operators.kind(node) in operators.NARROW - operators.VIEWS and not marks.is_wide(node)
        if gains:
            marks.widen(node)
        return gains

    def annotate(self, model: GraphModule) -> GraphModule:
        stored = functools.partial(_stored, model)
        saturating = masks.before_softmax(model.graph)
        unfit = masks.unquantizable(model.graph, stored, saturating)
        observer = functools.partial(observers.MaskObserver.with_args, scores=observers.Scores(), eps=_SMALLEST_SCALE)
        for_masks = {
            x: dataclasses.replace(_WIDE, observer_or_fake_quant_ctr=observer(is_last=x)) for x in (False, True)
        }
        # A view needs no conversions of its own. Its readers share the range of the operator that it is a view of.
        types, owners = dict[Node, QuantizationSpec](), dict[Node, Node]()

        def new_range(tensor: Node, spec: QuantizationSpec) -> QuantizationSpec:
            return for_masks[masks.ends_in_softmax(tensor)] if tensor in saturating and spec is _WIDE else spec

        for node in model.graph.nodes:
            if node in unfit or not _can_be_quantized(node, stored) or not (own := self._type(node, types, saturating)):
                continue
            name, x = operators.kind(node), node.all_input_nodes[0]
            types[node], owners[node] = own, owners[x] if name in operators.VIEWS else node
            if name in operators.VIEWS:
                continue
            inputs: dict[Node, Any] = {}
            for item in (item for item in node.all_input_nodes if is_float(item) and stored(item) is None):
                wanted = self._second_factor(own) if name == "product" and item is not x else own
                is_same = types.get(item) is wanted
                inputs[item] = SharedQuantizationSpec(owners[item]) if is_same else new_range(item, wanted)
            if name in (*operators.LAYERS, "embedding"):
                inputs[arguments(node)["weight"]] = own if name == "embedding" else self._weight(node)
            result: Any = new_range(node, own)
            if name in (*operators.SELECTIONS, "embedding", "pad") and x in inputs:
                result = SharedQuantizationSpec((x, node))
            elif fixed := operators.fixed_range(name, high := 255 if own is _NARROW else 65535):
                result = FixedQParamsQuantizationSpec(own.dtype, *fixed, 0, high, own.qscheme)
            node.meta[_ANNOTATION] = QuantizationAnnotation(inputs, result, _annotated=True)
        return model

    def _type(
        self, node: Node, types: Mapping[Node, QuantizationSpec], saturating: set[Node]
    ) -> QuantizationSpec | None:
        """Return the type of an operator's activations. A view of floats has none, since its readers quantize it."""
        name, x = operators.kind(node), node.all_input_nodes[0]
        if name == "embedding":
            return _NARROW if is_large_table(shape(x)) else _WIDE
        if name in operators.VIEWS:
            return types.get(x)
        if name in operators.SELECTIONS and x in types:
            return _WIDE if marks.is_wide(node) else types[x]
        may_hold_a_mask = node in saturating and name not in (*operators.LAYERS, "product")
        is_narrow = self._is_int8 and name in operators.NARROW and not (marks.is_wide(node) or may_hold_a_mask)
        return _NARROW if is_narrow else _WIDE

    def _second_factor(self, first: QuantizationSpec) -> QuantizationSpec:
        return _SYMMETRIC if first is _WIDE and self._soc.multiplies_16_bits else _NARROW

    def _weight(self, layer: Node) -> QuantizationSpec:
        size, width = self._block_size, shape(arguments(layer)["weight"])[1]
        if size and operators.kind(layer) == "linear" and width % size == 0 and width > size:
            observer = _compat.block_observer((1, size))
            return QuantizationSpec(torch.int8, observer, -7, 7, torch.per_channel_symmetric, 0)
        axis = int("transpose" in packet_name(layer))
        return QuantizationSpec(torch.int8, _BY_CHANNEL, -127, 127, torch.per_channel_symmetric, axis)

    def validate(self, model: GraphModule) -> None:
        """Accept any graph. What the NPU cannot run stays in float32."""

    def prepare_obs_or_fq_callback(self, model: GraphModule, _observers: dict[Any, Any]) -> None:
        """Mark what is left in float. By now etx has removed the annotations of what it or the user keeps so."""
        for node in model.graph.nodes:
            is_view = operators.kind(node) in (*operators.VIEWS, "")
            if not is_view and _ANNOTATION not in node.meta and is_float(node):
                marks.leave_in_float(node)


def _stored(model: GraphModule, node: Any) -> torch.Tensor | None:
    """Return the value of a constant, or None for any other node. A buffer that the model writes to is no constant."""
    if not isinstance(node, Node) or node.op != "get_attr" or _is_written(node):
        return None
    value = operator.attrgetter(str(node.target))(model)
    return value.detach() if isinstance(value, torch.Tensor) else None


def _is_written(node: Node) -> bool:
    return any(node in written(user) or (aliased(user) is node and _is_written(user)) for user in node.users)


def _can_be_quantized(node: Node, stored: masks.Stored) -> bool:
    name, given = operators.kind(node), arguments(node)
    if not name or not is_float(node) or stays_on_cpu(node) or written(node):
        return False
    floats = [item for item in (node, *node.all_input_nodes) if is_float(item)]
    if any(
        item.meta["val"].dtype != torch.float32 or 0 in [size for size in shape(item) if isinstance(size, int)]
        for item in floats
    ):
        return False
    if all(stored(item) is not None for item in node.all_input_nodes):
        return False
    if name in (*operators.LAYERS, *operators.NORMS, "embedding", "prelu"):
        weights = [given.get("weight"), given.get("bias")]
        return all(item is None or stored(item) is not None for item in weights) and (
            name != "linear" or len(shape(given["weight"])) == 2
        )
    return name != "pad" or not given["value"]
