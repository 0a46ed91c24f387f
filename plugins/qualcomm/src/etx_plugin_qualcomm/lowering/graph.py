"""Build the graph that QNN gets, in which each tensor has the layout, the rank and the encoding that the NPU needs.

A reshape or a permutation of the model only changes how a ``Value`` is seen. It becomes an operator when a reader needs
the data in another order. So an image stays channels-last from layer to layer, and no tensor needs over five axes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from etx_plugin_qualcomm import _compat
from etx_plugin_qualcomm._compat import edge, quantized
from etx_plugin_qualcomm.lowering.encodings import Encoding
from etx_plugin_qualcomm.options import Soc

MOST_AXES, USUAL_AXES = 5, 4
CHANNELS_LAST = (0, 2, 3, 1)
_WITH_SEVERAL_RESULTS = (
    edge.native_layer_norm.default,
    edge.native_group_norm.default,
    edge.max_pool2d_with_indices.default,
)
Sizes = tuple[int, ...]


class UnsupportedError(Exception):
    """The NPU cannot run an operator. The message is the reason that the manifest gives."""


@dataclass(frozen=True)
class Value:
    """A tensor of the model. ``node`` holds its data with the ``sizes``, of which the n-th is its axis ``order[n]``."""

    node: Node
    sizes: Sizes
    order: Sizes
    encoding: Encoding | None

    @classmethod
    def of(cls, node: Node, sizes: Sequence[int], encoding: Encoding | None, order: Sizes | None = None) -> Value:
        return cls(node, tuple(sizes), tuple(range(len(sizes))) if order is None else order, encoding)

    @property
    def shape(self) -> Sizes:
        return tuple(self.sizes[self.order.index(axis)] for axis in range(len(self.order)))

    @property
    def dtype(self) -> torch.dtype:
        return _value(self.node).dtype

    def permuted(self, axes: Sequence[int]) -> Value:
        axes = [axis % len(axes) for axis in axes]
        return replace(self, order=tuple(axes.index(axis) for axis in self.order))


def merged(shapes: Sequence[Sizes]) -> list[Sizes]:
    """Return shapes that broadcast in the same way, with neighbouring axes joined where they broadcast alike."""
    axes = (sizes for sizes in zip(*shapes, strict=True) if set(sizes) != {1})
    groups = [list(group) for _, group in itertools.groupby(axes, lambda sizes: [size == 1 for size in sizes])]
    return [tuple(math.prod(sizes[n] for sizes in group) for group in groups) or (1,) for n in range(len(shapes))]


class QnnGraph:
    """A graph of Edge operators that ExecuTorch's builders turn into QNN's one by one.

    Its nodes are named by their position, so equal partitions compile to equal bytes.
    """

    def __init__(self, soc: Soc) -> None:
        self.soc = soc
        self.module = GraphModule(torch.nn.Module(), Graph())
        self._numbers = itertools.count()
        self._made: dict[Any, Node] = {}

    def input(self, shape: Sizes, dtype: torch.dtype) -> Value:
        node = self._node("placeholder", "input", (), _compat.activation(shape or (1,), dtype), None)
        return Value.of(node, shape, None)

    def constant(self, tensor: torch.Tensor, encoding: Encoding | dict[str, Any] | None = None) -> Node:
        name = f"constant_{next(self._numbers)}"
        setattr(self.module, name, tensor := tensor.reshape(tensor.shape or (1,)).contiguous())
        return self._node("get_attr", name, (), tensor, encoding)

    def add(
        self,
        target: Any,
        args: Any,
        sizes: Sequence[int],
        encoding: Encoding | None,
        dtype: torch.dtype = torch.float32,
    ) -> Node:
        value = _compat.activation(tuple(sizes) or (1,), dtype)
        if target in _WITH_SEVERAL_RESULTS:
            target, args = operator.getitem, (self._node("call_function", target, tuple(args), (value,), encoding), 0)
        return self._node("call_function", target, tuple(args), value, encoding)

    def once(self, key: Any, make: Callable[[], Node]) -> Node:
        """Return the node that ``make`` adds, or the one that it has added under the same key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def finish(self, results: Sequence[tuple[Value, torch.dtype]]) -> GraphModule:
        """Add the outputs. The runtime pairs them with the program's by the order in which they were made."""
        outputs = []
        for value, dtype in results:
            sizes = value.shape if len(value.shape) <= MOST_AXES else (math.prod(value.shape[:-1]), value.shape[-1])
            node = self.tensor(value, sizes=sizes)
            if value.encoding:
                target, args = quantized.dequantize_per_tensor.default, [node]
            else:
                target, args = (edge.view_copy.default, [node]) if dtype == value.dtype else (_compat.CAST, [node])
            outputs.append(self.add(target, args, sizes, None, dtype))
        self.module.graph.output(tuple(outputs))
        return self.module

    def encoded(self, value: Value, encoding: Encoding | None) -> Value:
        """Return the value in this encoding, in the same layout. None leaves it as it is."""
        if encoding is None or encoding == value.encoding:
            return value
        args: list[Any] = [value.node]
        if value.encoding is None:
            args += [encoding.scale, encoding.zero, encoding.low, encoding.high, torch.int32]
        target = _compat.CAST if value.encoding else quantized.quantize_per_tensor.default
        node = self.once((value.node, encoding), lambda: self.add(target, args, _sizes(value.node), encoding))
        return replace(value, node=node, encoding=encoding)

    def saturated(self, node: Node, encoding: Encoding | None) -> Node:
        """Clamp an input that has only been quantized and moved, so that QNN cannot drop its quantization.

        QNN would pass the floats through a concatenation, or through a ReLU that the range has made needless.
        """
        source: Any = node
        while source.target in (edge.view_copy.default, edge.permute_copy.default, _compat.CAST):
            source = source.args[0]
        if encoding is None or source.target is not quantized.quantize_per_tensor.default:
            return node
        lowest = self.constant(encoding.codes(torch.tensor(encoding.ends[0])), encoding)
        return self.add(edge.maximum.default, [node, lowest], _sizes(node), encoding)

    def cast(self, value: Value, dtype: torch.dtype, encoding: Encoding | None = None) -> Value:
        if dtype == value.dtype:
            return value
        args, sizes = [value.node], _sizes(value.node)
        node = self.once((value.node, dtype, encoding), lambda: self.add(_compat.CAST, args, sizes, encoding, dtype))
        return replace(value, node=node, encoding=encoding)

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        """Return the value with another shape. Adding or dropping axes of size 1 keeps its layout."""
        old, new = ([axis for axis, size in enumerate(item) if size != 1] for item in (value.shape, shape))
        if [value.shape[axis] for axis in old] != [shape[axis] for axis in new]:
            return Value.of(self._ordered(value, tuple(range(len(value.order)))), shape, value.encoding)
        moved = (new[old.index(axis)] for axis in value.order if axis in old)
        order = tuple(next(moved) if axis in new else axis for axis in range(len(shape)))
        return Value(value.node, tuple(shape[axis] for axis in order), order, value.encoding)

    def tensor(self, value: Value, order: Sizes | None = None, sizes: Sequence[int] | None = None) -> Node:
        """Return a node that holds the value with its axes in ``order``, and then reshaped to ``sizes``."""
        order = tuple(range(len(value.order))) if order is None else order
        sizes = [value.shape[axis] for axis in order] if sizes is None else sizes
        return self._reshape(self._ordered(value, order), tuple(sizes), value.encoding)

    def _ordered(self, value: Value, order: Sizes) -> Node:
        sizes, axes = value.sizes, [value.order.index(axis) for axis in order]
        large = [axis for axis in axes if sizes[axis] != 1]
        if large == sorted(large):
            return value.node
        if len(axes) > USUAL_AXES:
            sizes, axes = _joined_runs(sizes, large)
        if len(axes) <= MOST_AXES:
            return self._permute(value.node, sizes, axes, value.encoding)
        node, now = value.node, list(range(len(axes)))
        for place, axis in enumerate(axes):  # Each step moves one axis, which takes only four.
            if (found := now.index(axis)) != place:
                parts = now[:place], now[place:found], [axis], now[found + 1 :]
                joined = tuple(math.prod(sizes[item] for item in part) for part in parts)
                node = self._permute(node, joined, [0, 2, 1, 3], value.encoding)
                now.insert(place, now.pop(found))
        return node

    def _permute(self, node: Node, sizes: Sizes, axes: list[int], encoding: Encoding | None) -> Node:
        source, result = self._reshape(node, sizes, encoding), [sizes[axis] for axis in axes]
        target, dtype = edge.permute_copy.default, _value(node).dtype
        return self.once((source, *axes), lambda: self.add(target, [source, axes], result, encoding, dtype))

    def _reshape(self, node: Node, sizes: Sizes, encoding: Encoding | None) -> Node:
        if (sizes or (1,)) == _sizes(node):
            return node
        if len(sizes) > MOST_AXES:
            raise UnsupportedError(f"it needs a tensor of over {MOST_AXES} dimensions")
        target, dtype = edge.view_copy.default, _value(node).dtype
        return self.once((node, sizes), lambda: self.add(target, [node], sizes, encoding, dtype))

    def _node(self, op: str, target: Any, args: Any, value: Any, encoding: Encoding | dict[str, Any] | None) -> Node:
        node = self.module.graph.create_node(op, target, args, name=f"n{next(self._numbers)}")
        node.meta["val"] = value
        if isinstance(encoding, Encoding):
            encoding = {
                "encoding": quantized.quantize_per_tensor.default,
                **{"scale": encoding.scale, "zero_point": encoding.zero, "dtype": torch.int32},
                **{"quant_min": encoding.low, "quant_max": encoding.high},
            }
        if encoding:
            node.meta[_compat.ENCODING] = encoding
        return node


def _value(node: Node) -> torch.Tensor:
    return node.meta["val"]


def _sizes(node: Node) -> Sizes:
    return tuple(_value(node).shape)


def _joined_runs(sizes: Sizes, axes: list[int]) -> tuple[Sizes, list[int]]:
    """Return an equal permutation, in which axes that stay neighbours are one. ``axes`` leaves out those of size 1."""
    places, runs = sorted(axes), list[list[int]]()
    for axis in axes:
        if runs and places.index(axis) == places.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    before = sorted(runs)
    return tuple(math.prod(sizes[axis] for axis in run) for run in before), [before.index(run) for run in runs]
