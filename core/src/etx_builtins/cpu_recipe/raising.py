"""Write a stretch of the Edge dialect as a module of the operators that a model calls, which passes recognize."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from etx.graph.constants import Constants
from etx.graph.nodes import arguments, is_tensor, op_name, packet_name, shape
from etx_builtins.cpu_recipe import stretches

aten = torch.ops.aten
_CONVOLUTIONS = {3: aten.conv1d.default, 4: aten.conv2d.default, 5: aten.conv3d.default}
# A model calls these for the first result of the Edge operator alone. Each is given that operator's arguments.
_FOR_FIRST_RESULT: dict[str, Callable[..., tuple[Any, ...]]] = {
    "native_layer_norm": lambda *given: (aten.layer_norm.default, *given),
    "native_group_norm": lambda x, weight, bias, *rest: (aten.group_norm.default, x, rest[3], weight, bias, rest[4]),
    "max_pool2d_with_indices": lambda *given: (aten.max_pool2d.default, *given),
    "_native_batch_norm_legit_no_training": lambda *given: (
        aten.batch_norm.default,
        *(*given[:5], False, *given[5:], False),
    ),
}


class RaisedStretch:
    """``module`` takes the values of the nodes ``inputs``, and returns those of the nodes ``outputs``.

    Constants become its weights, in float. ``widened_weights`` counts the elements of those that were integers.
    """

    def __init__(self, stretch: Sequence[Node], end: Node, stored: Constants, constants: set[Node]) -> None:
        self.end = end
        self._stored, self._constants = stored, constants
        self._graph, self._owner, self._copies = Graph(), torch.nn.Module(), dict[Node, Node]()
        self.members, self.widened_weights = set(stretch), 0
        read = (source for node in stretch for source in node.all_input_nodes if is_tensor(source))
        self.inputs = list(dict.fromkeys(node for node in read if node not in self.members and node not in constants))
        self.outputs = [node for node in stretch if not self.members.issuperset(node.users)]
        self._copies.update({node: self._graph.placeholder(f"x{index}") for index, node in enumerate(self.inputs)})
        for node in stretch:
            self._copies[node] = new = self._raise(node)
            new.meta = {
                key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta
            } | new.meta
        self._graph.output(tuple(self._copies[node] for node in self.outputs))
        self.module = GraphModule(self._owner, self._graph)

    def _raise(self, node: Node) -> Node:
        name, first, call = packet_name(node), node.all_input_nodes[0], self._graph.call_function
        if node.target is operator.getitem:
            is_whole = self._gives_one_result(first)
            return self._copies[first] if is_whole else call(operator.getitem, (self._copies[first], node.args[1]))
        if stretches.is_conversion(node, "quantize") or stretches.is_conversion(node, "dequantize"):
            return self._copies[first]
        given = arguments(node)
        if name in ("addmm", "mm") and (layer := self._as_linear(node)):
            return layer
        if stretches.has_one_dynamic_size(node):
            given["size"] = [-1 if isinstance(size, Node) else size for size in given["size"]]
        given = dict(torch.fx.map_arg(given, lambda source: self._operand(source, node)))  # type: ignore[arg-type]
        values = list(given.values())
        if self._gives_one_result(node):
            target, *values = _FOR_FIRST_RESULT[name](*values)
            return call(target, tuple(values))
        if name == "convolution" and not given["transposed"]:
            return call(_CONVOLUTIONS[len(shape(node))], (*values[:6], given["groups"]))
        if name == "_softmax":
            return call(aten.softmax.int, tuple(values[:2]))
        if name == "view_copy":
            return call(aten.reshape.default, tuple(values))
        if not op_name(node).startswith("aten."):
            return call(aten.to.dtype, (values[0], torch.float32, False, True))
        packet = getattr(aten, name if name in ("_to_copy", "index_copy") else name.removesuffix("_copy"))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: self._operand(source, node))
        return call(packet, args, dict(kwargs))

    def _gives_one_result(self, node: Node) -> bool:
        return packet_name(node) in _FOR_FIRST_RESULT and all(user.args[1] == 0 for user in node.users if user.users)

    def _as_linear(self, node: Node) -> Node | None:
        given = arguments(node)
        x, weight = (given["mat1"], given["mat2"]) if "mat1" in given else given.values()
        bias: Any = given["self"] if "mat1" in given else None
        has_plain_bias = bias is None or (bias in self._constants and shape(bias) == shape(weight)[1:])
        if (
            weight not in self._constants
            or not has_plain_bias
            or (given.get("alpha", 1), given.get("beta", 1)) != (1, 1)
        ):
            return None
        operands = self._operand(x, node), self._weight(self._value(weight).T), bias and self._operand(bias, node)
        return self._graph.call_function(aten.linear.default, operands)

    def _operand(self, source: Node, reader: Node) -> Node:
        if source in self._constants and source not in self._copies:
            self._copies[source] = self._weight(self._value(source))
        if source in self._copies:
            return self._copies[source]
        tensor, axis = stretches.size_source(reader, source)  # type: ignore[misc]
        return self._graph.call_function(aten.sym_size.int, (self._copies[tensor], axis))

    def _weight(self, value: torch.Tensor) -> Node:
        name, value = f"weight_{len(self._graph.nodes)}", value.contiguous()
        setattr(self._owner, name, torch.nn.Parameter(value, requires_grad=False))
        return self._graph.get_attr(name)

    def _value(self, node: Node) -> Any:
        if node in self._stored:
            return self._stored[node]
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._value)
        value = node.target(*args, **kwargs)  # type: ignore[operator]
        if stretches.is_conversion(node, "dequantize") and value.squeeze().dim() > 1:
            self.widened_weights += value.numel()
        return value
