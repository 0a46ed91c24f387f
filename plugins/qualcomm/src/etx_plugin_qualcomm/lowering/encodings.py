"""Read from a quantized graph how each operator's inputs and result are encoded as integers."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Constants, Editor, get_mark, is_float, mark, op_name
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm.quantization import marks

QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_KEY = "qualcomm_encodings"


@dataclass(frozen=True)
class Encoding:
    """A value is ``(code - zero) * scale``, for a code from ``low`` to ``high``."""

    scale: float
    zero: int
    low: int
    high: int

    @classmethod
    def covering(cls, least: float, most: float, high: int) -> Encoding:
        """Return the unsigned encoding with the finest steps that holds both ends, and holds 0 exactly."""
        least, most = min(least, 0.0), max(most, 0.0)
        zero = min(max(round(-least / (most - least) * high), 1), high - (most > 0)) if least else 0
        scale = max(most / max(high - zero, 1), -least / max(zero, 1)) or 1.0
        return cls(float(torch.tensor(scale)), zero, 0, high)

    @classmethod
    def of(cls, conversion: Node) -> Encoding:
        """Return the encoding of a quantize or dequantize node. The NPU's 8-bit activations are unsigned."""
        found = cls(*conversion.args[1:5])  # type: ignore[arg-type]
        return cls(found.scale, found.zero + 128, 0, 255) if -128 <= found.low < 0 else found

    @property
    def ends(self) -> tuple[float, float]:
        return (self.low - self.zero) * self.scale, (self.high - self.zero) * self.scale

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        codes = (values.double() / self.scale).round().add(self.zero).clamp(self.low, self.high)
        types = {(False, False): torch.uint8, (True, False): torch.int8, (False, True): torch.int32}
        return codes.to(types.get((self.low < 0, self.high > 255), torch.int16 if self.high < 2**15 else torch.int32))


@dataclass(frozen=True)
class Encodings:
    """The encodings of one operator. ``inputs`` follow ``operands``, and are None for all but quantized activations."""

    inputs: tuple[Encoding | None, ...]
    result: Encoding | None


def operands(node: Node) -> list[Node]:
    """Return the nodes among a call's arguments, in order and with repeats."""
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return found


def of(node: Node) -> Encodings:
    return node.meta.get(_KEY) or Encodings((None,) * len(operands(node)), None)


def is_stored(node: Any, constants: Constants) -> bool:
    """Tell whether ``node`` is a constant, or the dequantized value of one."""
    return node in constants or (is_dequantize(node) and all(item in constants for item in node.all_input_nodes))


def is_dequantize(node: Node) -> bool:
    return op_name(node).partition(".")[2].startswith("dequantize")


def fold(editor: Editor) -> None:
    """Remove each pair of a quantize and a dequantize node, and mark the operators around it with its encoding.

    The NPU converts where two encodings differ. The marks are plain values, since an ETRecord saves them as JSON.
    """
    graph = editor.graph
    pairs = {node: node.all_input_nodes[0] for node in graph.nodes if op_name(node) == DEQUANTIZE}
    pairs = {node: first for node, first in pairs.items() if op_name(first) == QUANTIZE}
    for node in filter(operators.kind, graph.nodes):
        inputs = [astuple(Encoding.of(x)) if x in pairs else None for x in _float_variables(node, editor.constants)]
        results = [Encoding.of(user) for user in _readers(node) if op_name(user) == QUANTIZE]
        result = astuple(max(results, key=lambda item: item.high)) if results else None
        if result or any(inputs):
            mark(node, _KEY, (operators.kind(node), inputs, result))
    for node, first in pairs.items():
        node.replace_all_uses_with(first.all_input_nodes[0])
        graph.erase_node(node)
        if not first.users:
            graph.erase_node(first)


def bind(editor: Editor) -> None:
    """Turn the marks of ``fold`` into what ``of`` returns. A decomposition passes a mark on to other operators too."""
    calls = list(filter(operators.kind, editor.graph.nodes))
    for node in calls:
        name, inputs, result = get_mark(node, _KEY) or ("", (), None)
        variables = _float_variables(node, editor.constants)
        if name == operators.kind(node) and len(inputs) == len(variables):
            given = {item: codes and Encoding(*codes) for item, codes in zip(variables, inputs, strict=True)}
            node.meta[_KEY] = Encodings(tuple(map(given.get, operands(node))), result and Encoding(*result))
        elif operators.kind(node) == "getitem" and is_float(node):
            node.meta[_KEY] = Encodings((None,), of(node.all_input_nodes[0]).result)
    _spread(calls, editor.constants)


def _float_variables(node: Node, constants: Constants) -> list[Node]:
    return [item for item in operands(node) if is_float(item) and not is_stored(item, constants)]


def _readers(node: Node) -> list[Node]:
    """Return the users of a node's result, or of its first result if it has several."""
    firsts = [user for user in node.users if op_name(user) == "getitem" and user.args[1] == 0]
    return [user for item in firsts or [node] for user in item.users]


def _spread(calls: list[Node], constants: Constants) -> None:
    """Give encodings to the views that have none, such as those that the conversion to the Edge dialect has added."""
    views = {node for node in calls if operators.kind(node) in operators.VIEWS and is_float(node)}
    for node in calls:
        known = of(node)
        passes = (item in views or (node in views and not marks.is_in_float(item)) for item in operands(node))
        given = (of(item).result if flag else None for item, flag in zip(operands(node), passes, strict=True))
        inputs = tuple(own or passed for own, passed in zip(known.inputs, given, strict=True))
        node.meta[_KEY] = Encodings(inputs, known.result or (inputs[0] if node in views else None))
    for node in reversed(calls):
        known = of(node)
        if node in views and known.inputs[0] is None and not is_stored(node.all_input_nodes[0], constants):
            wanted = {of(user).inputs[operands(user).index(node)] for user in node.users}
            result = known.result or (None if None in wanted else max(wanted, key=lambda item: item.high))  # type: ignore[union-attr]
            node.meta[_KEY] = replace(known, inputs=(result, *known.inputs[1:]), result=result)
