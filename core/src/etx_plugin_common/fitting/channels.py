"""Find the tensors whose channels can be rescaled without changing the float model's results.

A factor for each channel goes into whatever writes the tensors, and its inverse goes into the layers that read them.
Every operator in between must commute with a positive factor. ReLU6 and GELU do not.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from etx.graph import arguments, is_tensor, op_name, packet_name, permutation, same_shape, same_size, shape
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.ranges import Range, unrounded

_SAME_VALUES = {"clone", "contiguous", "alias", "detach", "to", "_to_copy"}
_RESHAPES = {"reshape", "view_copy", "flatten", "squeeze", "unsqueeze", "squeeze_copy", "unsqueeze_copy"}
_SELECTIONS = {"slice", "slice_copy", "select", "select_copy"}
_RECTIFIERS = {"relu", "leaky_relu"}
# Each pooling operator, with the number of trailing dimensions that it works on.
_POOLS = {"max_pool1d": 1, "avg_pool1d": 1, "adaptive_avg_pool1d": 1}
_POOLS |= dict.fromkeys(("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d"), 2)
_NORMS = {"layer_norm", "rms_norm"}


@dataclass(eq=False)
class Channels:
    """A set of tensors whose channels must be rescaled together.

    ``members`` maps each tensor to its channel dimension, counted from the end. ``readers`` and ``writers`` are layers.
    ``constants`` are the arguments of other writing nodes that hold one value for each channel.
    """

    members: dict[Node, int] = field(default_factory=dict)
    readers: list[Layer] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    constants: list[tuple[Node, str]] = field(default_factory=list)
    static_ranges: list[Range] = field(default_factory=list)
    # Whether a constant that is added to the channels reaches the readers unchanged.
    can_shift: bool = True

    @property
    def can_scale(self) -> bool:
        is_free = (layer.is_own or (layer.lookups and not layer.is_static) for layer in self.readers)
        return all(is_free) and all(layer.is_own for layer in self.writers)

    def scale(self, network: Network, factors: torch.Tensor) -> None:
        for layer in self.writers:
            layer.rescale(outputs=factors)
        for layer in self.readers:
            layer.rescale(inputs=1 / factors)
        for node, name in self.constants:
            old = network.constant(arguments(node)[name])
            network.set_constant(node, name, old * factors.reshape(old.shape))

    def shift(self, network: Network, amounts: torch.Tensor) -> None:
        for layer in self.readers:
            layer.shift(-(layer.exact() @ amounts))
        for layer in self.writers:
            layer.shift(amounts)
        for node, name in self.constants:
            if name == "bias":
                network.set_constant(node, name, network.constant(arguments(node)[name]) + amounts)


def find(network: Network) -> Iterator[Channels]:
    """Yield each set of channels that a quantized layer reads."""
    seen: set[Node] = set()
    for layer in network.layers.values():
        if layer.rounded and layer.source not in seen and (found := _channels_around(network, layer)):
            seen.update(found.members)
            yield found


def _channels_around(network: Network, first: Layer) -> Channels | None:
    """Return the set of channels that contains the input of ``first``, or None if it cannot be rescaled."""
    found, waiting = Channels(), [(first.source, first.axis)]
    count = shape(first.source)[first.axis]
    while waiting:
        node, axis = waiting.pop()
        if node in found.members:
            if found.members[node] != axis:
                return None
            continue
        if node not in network.sources or node in network.outputs or node in network.state.values():
            return None
        if not is_tensor(node) or node.meta["val"].dtype != torch.float32 or not same_size(shape(node)[axis], count):
            return None
        found.members[node] = axis
        if not _add_writer(network, found, node, axis):
            if (carried := _operands_to_scale(network, node, axis)) is None:
                return None
            waiting += carried
            found.can_shift &= node in network.ranges or packet_name(node) in (*_SAME_VALUES, *_RESHAPES, *_SELECTIONS)
        for user in network.users[node]:
            if layer := network.layers.get(user):
                if layer.axis != axis:
                    return None
                found.readers.append(layer)
                found.can_shift &= layer.is_linear and not layer.is_static
            elif packet_name(user) != "sym_size":
                axes = range(-len(shape(user)), 0) if is_tensor(user) else ()
                onward = [(user, own) for own in axes if (node, axis) in (_operands_to_scale(network, user, own) or ())]
                if not onward or _is_writer(network, user, onward[0][1]):
                    return None
                waiting.append(onward[0])
    found.readers.sort(key=lambda layer: layer.node)
    rounding = (item for node, item in network.ranges.items() if item.scale and unrounded(node) in found.members)
    found.static_ranges = list(dict.fromkeys(rounding))
    found.can_shift &= not found.static_ranges
    return found


def _is_writer(network: Network, node: Node, axis: int) -> bool:
    return _add_writer(network, Channels(), node, axis)


def _add_writer(network: Network, found: Channels, node: Node, axis: int) -> bool:
    """Add the node to ``found`` if it can absorb a factor for each channel, and tell whether it can."""
    if layer := network.layers.get(node):
        if layer.axis == axis:
            found.writers.append(layer)
        return layer.axis == axis
    given, count = arguments(node), shape(node)[axis]

    def is_by_channel(name: str) -> bool:
        value = network.constants.get(given[name]) if isinstance(given[name], Node) else None
        if value is None or value.dtype != torch.float32 or value.dim() < -axis:
            return False
        return value.numel() == value.shape[axis] == count

    if packet_name(node) in _NORMS and axis == -1:
        names = [name for name in ("weight", "bias") if given.get(name) is not None]
        names = names if "weight" in names and all(map(is_by_channel, names)) else []
    else:
        names = [name for name in ("self", "other") if op_name(node) == "aten.mul.Tensor" and is_by_channel(name)][:1]
    found.constants += [(node, name) for name in names]
    found.can_shift &= not names or "bias" in names
    return bool(names)


def _operands_to_scale(network: Network, node: Node, axis: int) -> list[tuple[Node, int]] | None:
    """Return the operands, each with its channel dimension, that must be scaled in order to scale ``node``."""
    name, given = packet_name(node), arguments(node)
    x: Any = network.sources[node][0] if network.sources[node] else None
    if not is_tensor(x) or node in network.layers:
        return None
    if node in network.ranges or name in _SAME_VALUES | _RECTIFIERS or (name == "dropout" and not given["train"]):
        return [(x, axis)] if x.meta["val"].dtype == node.meta["val"].dtype else None
    if name in _POOLS:
        return [(x, axis)] if axis < -_POOLS[name] else None
    if name == "pad":
        return [(x, axis)] if not given["value"] and axis < -(len(given["pad"]) // 2) else None
    if (order := permutation(node)) is not None:
        return [(x, order[axis] - len(order))]
    if name in _RESHAPES:
        return _axis_before_reshape(x, node, axis)
    if name in _SELECTIONS or (name == "mean" and given.get("dim")):
        rank = len(shape(x))
        touched = {dim % rank - rank for dim in (given["dim"] if name == "mean" else [given["dim"]])}
        left = [own for own in range(-rank, 0) if rank == len(shape(node)) or own not in touched]
        return None if left[axis] in touched else [(x, left[axis])]
    operands: list[Any] = [given.get("self"), given.get("other")]
    if op_name(node) in ("aten.add.Tensor", "aten.sub.Tensor"):
        is_fit = all(is_tensor(item) and len(shape(item)) >= -axis for item in operands)
        return [(item, axis) for item in operands] if is_fit else None
    if op_name(node) == "aten.mul.Tensor" and operands[0] is not operands[1]:
        # In a product of a gate and a value, scale the value.
        gated = [item for item in operands if is_tensor(item) and _follows_a_layer(network, item, axis)]
        others = [item for item in operands if item not in gated[:1]]
        return [(gated[0], axis)] if gated and not _follows_a_layer(network, others[0], axis) else None
    return None


def _follows_a_layer(network: Network, node: Any, axis: int) -> bool:
    while node in network.ranges or (is_tensor(node) and packet_name(node) == "relu"):
        node = network.sources[node][0]
    return node in network.layers and network.layers[node].axis == axis


def _axis_before_reshape(x: Node, node: Node, axis: int) -> list[tuple[Node, int]] | None:
    before, after = shape(x), shape(node)
    for own in range(-len(before), 0):
        inner = [math.prod(sizes[len(sizes) + place + 1 :]) for sizes, place in ((before, own), (after, axis))]
        if same_shape([before[own], inner[0]], [after[axis], inner[1]]):
            return [(x, own)]
    return None
