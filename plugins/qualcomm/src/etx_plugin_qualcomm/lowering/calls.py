"""This module gives the translation of one operator its arguments, in the forms that the NPU takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Constants, arguments, op_name
from etx_plugin_qualcomm.lowering import encodings
from etx_plugin_qualcomm.lowering.encodings import Encoding
from etx_plugin_qualcomm.lowering.graph import QnnGraph, Sizes, UnsupportedError, Value
from etx_plugin_qualcomm.quantization.masks import HUGE

LARGEST_FLOAT16 = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Call:
    """One operator of a partition. ``values`` has the results of those before it."""

    node: Node
    graph: QnnGraph
    values: Mapping[Node, Value]
    constants: Constants

    def __getitem__(self, name: str) -> Any:
        return arguments(self.node)[name]

    @property
    def first(self) -> Any:
        return self.node.args[0]

    @property
    def result(self) -> torch.Tensor:
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def shape(self) -> Sizes:
        return tuple(self.result.shape)

    @property
    def encoding(self) -> Encoding | None:
        return encodings.of(self.node).result

    def is_variable(self, operand: Any) -> bool:
        return isinstance(operand, Node) and not encodings.is_stored(operand, self.constants)

    def read(self, operand: Any) -> Value:
        """Return an operand that is computed as the program runs, in the encoding that this operator takes it in."""
        if not self.is_variable(operand):
            raise UnsupportedError("the NPU does not take a constant as this operand")
        encoding = encodings.of(self.node).inputs[encodings.operands(self.node).index(operand)]
        value = self.values[operand]
        # The NPU has no 64-bit integers. The core keeps on the CPU whatever could need them.
        return (
            self.graph.cast(value, torch.int32) if value.dtype == torch.int64 else self.graph.encoded(value, encoding)
        )

    def stored(self, operand: Any) -> torch.Tensor:
        """Return the values of a constant or a number."""
        if not isinstance(operand, Node):
            return torch.tensor(operand)
        if self.is_variable(operand):
            raise UnsupportedError("the NPU needs a constant for a weight or a bias")
        if operand in self.constants:
            return self.constants[operand]
        args, kwargs = torch.fx.map_arg((operand.args, operand.kwargs), self.constants.__getitem__)
        return operand.target(*args, **kwargs)  # type: ignore[operator]

    def constant(self, values: torch.Tensor, dtype: torch.dtype = torch.float32, high: int | None = None) -> Node:
        """Add a constant operand. It gets as many bits as the operator's other operands, or codes up to ``high``."""
        if dtype != torch.float32:
            if dtype != torch.bool and not torch.equal(values.int().to(values.dtype), values):
                raise UnsupportedError("the NPU's integers have 32 bits")
            return self.graph.constant(values.to(torch.bool if dtype == torch.bool else torch.int32))
        known, values = encodings.of(self.node), values.float()
        if not (like := next(filter(None, [*known.inputs, known.result]), None)):
            # The NPU's float16 has no infinity to rely on, and the largest number masks as well.
            return self.graph.constant(values.clamp(-LARGEST_FLOAT16, LARGEST_FLOAT16))
        if known.result and values.min() <= HUGE < known.result.ends[0]:  # It is a mask, which may saturate.
            values = values.masked_fill(values <= HUGE, known.result.ends[0])
        if not values.isfinite().all():
            raise UnsupportedError("integers cannot hold its NaN or Inf")
        encoding = Encoding.covering(float(values.min()), float(values.max()), high or like.high)
        if not values.any():  # Zeros fit any scale, and QNN fails on one that is far from the other operands'.
            encoding = replace(encoding, scale=like.scale)
        return self.graph.constant(encoding.codes(values), encoding)

    def table(self, operand: Node) -> tuple[Node, Encoding | None]:
        """Return a constant whose values the operator passes on, with the encoding that its result then has."""
        values = self.stored(operand)
        if not (self.encoding and values.is_floating_point()):
            return self.constant(values, values.dtype), None
        is_rounded = op_name(operand) == "quantized_decomposed.dequantize_per_tensor.default"
        encoding = Encoding.of(operand) if is_rounded else self.encoding
        return self.graph.once(
            (operand, encoding), lambda: self.graph.constant(encoding.codes(values), encoding)
        ), encoding

    def emit(self, target: Any, args: Sequence[Any], order: Sizes | None = None, **given: Any) -> Value:
        """Add the operator that computes the result with its axes in ``order``.

        ``sizes`` is the shape that the operator sees, if that joins or splits axes. ``encoding`` replaces the graph's.
        """
        order = tuple(range(len(self.shape))) if order is None else order
        sizes, encoding = [self.shape[axis] for axis in order], given.get("encoding", self.encoding)
        dtype = torch.int32 if self.result.dtype == torch.int64 else self.result.dtype
        return Value.of(
            self.graph.add(target, args, given.get("sizes", sizes), encoding, dtype), sizes, encoding, order
        )
