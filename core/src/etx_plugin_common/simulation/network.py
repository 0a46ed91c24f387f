"""Read a quantized graph as layers, ranges and the nodes between them, so that it can run with or without rounding."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, arguments, get_mark, is_tensor, mark, packet_name, reached, shape, written
from etx_plugin_common.simulation import grids, layers, ranges
from etx_plugin_common.simulation.layers import Layer, Origin

# Backends limit the ratio of a static layer's scales.
_SMALLEST_STATIC_SCALE = 2**-16
# A result with at least this many values in a row is taken for the logits of a vocabulary.
FEWEST_LOGITS = 8192
# A layer's mark of this name, which survives retracing, is an index into the list of this name in ``context.state``.
_FLOAT_LAYER = "etx_float_layer"
_TAKE_ANY_RANGE = {
    *("relu", "relu6", "hardtanh", "clamp", "leaky_relu", "hardswish", "silu", "gelu", "add", "sub", "mul", "mean"),
    *("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "pad"),
    *("reshape", "view_copy", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "slice", "slice_copy", "cat"),
    *("select", "clone", "contiguous", "dropout", "layer_norm", "rms_norm", "upsample_nearest2d"),
}


class CannotFitError(Exception):
    """The graph cannot be fitted. The message is the reason that the manifest records."""


class Network:
    """A view of a quantized graph. A pass changes its ``layers`` and ``ranges``, and then calls ``write``.

    ``steps`` lists the nodes to run, in order, and ``sources`` lists what each of them reads. A layer or a range stands
    for its quantize and dequantize nodes too. ``state`` maps each mutated buffer to the node with its new value, if
    there is one.

    ``output_layer`` is the layer that ``common/shortlist`` will round, if any. In ``layers`` it is still in float.
    """

    def __init__(self, program: ExportedProgram, editor: Editor, context: etx.Context) -> None:
        self.program, self.editor, self.context, self.constants = program, editor, context, editor.constants
        graph, signature = editor.graph, program.graph_signature
        self.ranges = ranges.find(graph)
        found = (self._read_layer(node) for node in graph.nodes if node.target in layers.TARGETS)
        self.layers = {layer.node: layer for layer in found if layer}

        specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        results: Any = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))  # type: ignore[arg-type]
        self.inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        self.outputs = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT and is_tensor(node)]
        updates = {spec.target: node for node, spec in results if spec.kind == OutputKind.BUFFER_MUTATION}
        others = [node for node in specs if node not in self.constants and node not in self.inputs]
        self.state: dict[Node, Node | None] = {node: updates.get(specs[node].target) for node in others}
        stored = {**program.constants, **program.state_dict}
        self.initial_state = {node: stored[specs[node].target or ""] for node in others}

        self.sources: dict[Node, list[Node]] = {}
        needed = {node for node, _ in results if isinstance(node, Node)}
        for node in reversed(graph.nodes):
            if self._is_final_write(node):
                self.state[node.args[0]] = node.args[1]
                needed.add(node.args[1])
            elif node.op == "call_function" and (node in needed or written(node)):
                self.sources[node] = self._sources(node)
                needed.update(self.sources[node])
        self.steps = list(reversed(self.sources))
        self.layers = {node: layer for node, layer in self.layers.items() if node in self.sources}
        self.output_layer = self._set_output_layer_aside() if "common/shortlist" in context.passes else None
        self.users: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in self.steps:
            for source in self.sources[node]:
                self.users[source].append(node)
        for item in self.ranges.values():
            item.is_adjustable = item.is_adjustable and all(map(self._takes_any_range, item.nodes))

    def by_input(self) -> list[list[Layer]]:
        """Return the layers in order, grouping the linear layers that read the same tensor with the same rounding."""
        found: dict[Any, list[Layer]] = collections.defaultdict(list)
        for node, layer in self.layers.items():
            rounding = layer.rounding and (layer.rounding.scale, layer.rounding.zero, layer.rounding.high)
            found[(layer.source, rounding) if layer.is_linear else node].append(layer)
        return list(found.values())

    def constant(self, node: Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.program.graph_module, str(node.target))
        return self.constants[node]

    def set_constant(self, node: Node, name: str, value: torch.Tensor) -> None:
        """Give one argument of ``node`` a new constant value. Other readers keep the old one."""
        given = arguments(node)
        given[name] = self.constants.add(given[name].name, value, is_weight=False)
        node.args = tuple(given.values())[: len(node.args)]
        node.kwargs = {key: given[key] for key in node.kwargs}
        self.sources[node] = node.all_input_nodes

    def change_input(self, readers: Sequence[Layer], change: Callable[[Builder, Node], Node]) -> None:
        """Put the nodes that ``change`` inserts between the layers' source and its rounding. Call it last in a pass."""
        source = readers[0].source
        rounding = reached([layer.node.all_input_nodes[0] for layer in readers], _until(source))
        first = sorted(user for user in source.users if user in rounding or self.layers.get(user) in readers)
        first[0].meta["nn_module_stack"] = readers[0].node.meta.get("nn_module_stack", {})
        changed = change(Builder(first[0]), source)
        for node in first:
            node.replace_input_with(source, changed)

    def is_tied(self, layer: Layer) -> bool:
        """Tell whether an embedding table has the layer's weight."""
        copies = self._float_copies(layer) if layer.base is not None else ()
        return any(user.target is torch.ops.aten.embedding.default for copy in copies for user in copy.users)

    def snapshot(self) -> list[tuple[Any, str, Any]]:
        """Return everything that a pass may change, as triples of an object, an attribute's name and its value."""
        parts: list[tuple[Any, tuple[str, ...]]] = [(item, ("factor",)) for item in self.ranges.values()]
        parts += [(layer, ("origin", "rounded", "bias")) for layer in self.layers.values()]
        parts += [(node, ("args", "kwargs")) for node in self.steps]
        return [(part, name, getattr(part, name)) for part, names in parts for name in names]

    def differs_from(self, snapshot: Sequence[tuple[Any, str, Any]]) -> bool:
        return any(getattr(part, name) is not value for part, name, value in snapshot)

    def restore(self, snapshot: Sequence[tuple[Any, str, Any]]) -> None:
        for part, name, value in snapshot:
            if getattr(part, name) is not value:
                setattr(part, name, value)
        self.sources = {node: self._sources(node) for node in self.sources}

    def write(self) -> None:
        for layer in self.layers.values():
            layer.write(self.constants)
            if layer.origin.index is not None:
                self.remember(layer.node, layer.origin)
        for item in dict.fromkeys(self.ranges.values()):
            item.write()

    def remember(self, node: Node, float_layer: Callable[[Sequence[torch.Tensor]], Any]) -> None:
        """Record a function of ``context.float_weights()`` that gives the layer's float weight and bias."""
        known = self.context.state.setdefault(_FLOAT_LAYER, [])
        mark(node, _FLOAT_LAYER, len(known))
        known.append(float_layer)

    def _origin_of(self, node: Node) -> Origin | None:
        number = get_mark(node, _FLOAT_LAYER)
        found = None if number is None else self.context.state[_FLOAT_LAYER][number]
        return found if isinstance(found, Origin) else None

    def _set_output_layer_aside(self) -> Layer | None:
        """Return the last layer if it gives one token's logits in 4 bits, and put its float twin into ``layers``."""
        layer = next(reversed(self.layers.values()), None)
        if not (layer and layer.is_linear and layer.rounded and layer.rounding and layer.base is not None):
            return None
        (*rows, logits), (source, weight, *_) = shape(layer.node), layer.node.all_input_nodes
        is_one_row = all(type(size) is int and size == 1 for size in rows)
        is_by_row = layer.rounded.grid == grids.Grid(-8, 7, layer.base.shape[1]) and not layer.is_static
        is_alone = len(source.users) == len(weight.users) == len(_stored(weight).users) == 1
        if not (is_one_row and logits >= FEWEST_LOGITS and is_by_row and is_alone):
            return None
        self.layers[layer.node] = dataclasses.replace(layer, rounded=None, rounding=None, is_own=False, lookups=())
        return layer

    def _is_final_write(self, node: Any) -> bool:
        """Tell whether the node writes a buffer's new value, which tracing places at the end of the graph."""
        if node.target is not torch.ops.aten.copy_.default or node.args[0] not in self.state or node.users:
            return False
        return is_tensor(node.args[1]) and max(node.args[0].users) is node

    def _takes_any_range(self, node: Node) -> bool:
        """Tell whether the range at ``node`` may change.

        Backends fix the ranges around some operators, and the ranges of the inputs and outputs stay as calibrated.
        """
        beside = (ranges.unrounded(node), *self.users[node])
        is_known = (
            other in self.layers or other in self.ranges or packet_name(other) in _TAKE_ANY_RANGE for other in beside
        )
        return node not in self.outputs and all(is_known)

    def _sources(self, node: Node) -> list[Node]:
        if node in self.layers:
            return [self.layers[node].source]
        return [ranges.unrounded(node)] if node in self.ranges else node.all_input_nodes

    def _read_layer(self, node: Node) -> Layer | None:
        given, constants = arguments(node), self.constants
        weight, rounded, integer_bias = (
            given["weight"],
            *(grids.read(given[key], constants) for key in ("weight", "bias")),
        )
        bias = integer_bias.values() if integer_bias else constants.get(given["bias"])
        values = rounded.codes if rounded else constants.get(weight)
        if values is None or values.dim() < 2 or not values.numel() or node.meta["val"].dtype != torch.float32:
            return None
        if given["bias"] is not None and (bias is None or bias.shape != values.shape[:1]):
            return None
        rounding = self.ranges.get(given["input"])
        origin, base = Origin(None, bias), None if rounded else values
        if rounded and rounded.codes.dtype == torch.int8:
            floats = self.context.float_weights()
            origin = self._origin_of(node) or Origin(_index_in(floats, rounded), bias)
            base = None if origin.index is None else floats[origin.index]
            if rounding and rounding.scale is not None:
                least = min(float(rounded.scales.min()), _SMALLEST_STATIC_SCALE)
                rounded = dataclasses.replace(rounded, grid=dataclasses.replace(rounded.grid, smallest_scale=least))
        is_own = base is not None and len(weight.users) == len(_stored(weight).users) == 1
        layer = Layer(
            node=node,
            source=ranges.unrounded(given["input"]) if rounding else given["input"],
            rounding=rounding,
            base=base,
            origin=origin,
            rounded=rounded,
            bias=bias,
            is_own=is_own,
        )
        if is_own and rounded and (copies := self._float_copies(layer)):
            lookups = [user for copy in copies for user in copy.users]
            is_table = all(user.target is torch.ops.aten.embedding.default for user in lookups)
            layer.is_own, layer.lookups = False, lookups if is_table and len(self.context.methods) <= 1 else []
        return layer

    def _float_copies(self, layer: Layer) -> list[Node]:
        """Return the float constants that equal the layer's weight, such as an embedding table that is tied to it."""
        assert layer.base is not None
        alike = (node for node, other in self.constants.items() if node.users and other.shape == layer.base.shape)
        floats = (node for node in alike if self.constants[node].dtype == torch.float32)
        return [node for node in floats if torch.equal(self.constants[node], layer.exact())]


def _until(source: Node) -> Callable[[Node], list[Node]]:
    return lambda node: [] if node is source else node.all_input_nodes


def _stored(weight: Node) -> Node:
    return weight if weight.op == "placeholder" else weight.all_input_nodes[0]


def _index_in(floats: Sequence[torch.Tensor], rounded: grids.Rounded) -> int | None:
    """Return the index of the float tensor that was rounded, or None if none fits or two different ones do."""
    fitting = [index for index, weight in enumerate(floats) if rounded.is_rounding_of(weight)]
    is_sure = fitting and all(torch.equal(floats[index], floats[fitting[0]]) for index in fitting[1:])
    return fitting[0] if is_sure else None
