"""Run all samples through a network one layer at a time, keeping the activations on disk between layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from etx.graph import arguments, is_tensor, reached, shape, written
from etx_plugin_common.simulation import caches
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.spool import Spool

aten = torch.ops.aten
Watcher = Callable[[Node, int, Any], None]
# At most about this many weights are held in float at a time.
_WEIGHTS_AT_ONCE = 2**23


class Stream:
    """A run of the network on several samples that can stop before any node.

    An ``exact`` stream computes the float model. Any other uses the network's current weights and ranges. ``watch`` is
    called with each node, the number of the sample, and the node's value.

    A language model computes its last layers only for the last position, although every position is the last of some
    text. With a ``stride``, those layers are computed for positions that far apart, along a new first dimension.
    """

    def __init__(
        self,
        network: Network,
        inputs: Sequence[Spool],
        numbers: Sequence[int],
        exact: bool,
        stride: int = 0,
        watch: Watcher | None = None,
    ) -> None:
        self._network, self._numbers, self._exact, self._stride, self._watch = network, numbers, exact, stride, watch
        self._step_numbers = {node: place for place, node in enumerate(network.steps)}
        self._selections, self._spread = _spread_positions(network) if stride else ({}, set())
        self._next = 0
        self._live: dict[Node, Any] = {
            node: _SpoolView(spool, numbers) for node, spool in zip(network.inputs, inputs, strict=True)
        }

    def values(self, node: Node, start: int = 0) -> Iterator[torch.Tensor]:
        """Yield the node's value for each sample. The node must have run, and a later node must read it."""
        is_constant = node not in self._live
        for index in range(start, len(self._numbers)):
            yield self._network.constant(node) if is_constant else self._live[node][index]

    def run(self, until: Node | None = None) -> None:
        """Run the nodes before ``until``, or all remaining nodes."""
        end, held = len(self._step_numbers) if until is None else self._step_numbers[until], 0
        for place in range(self._next, end):
            if layer := self._network.layers.get(self._network.steps[place]):
                if held and held + layer.size > _WEIGHTS_AT_ONCE:
                    self._run_stage(place)
                    held = 0
                held += layer.size
        self._run_stage(end)

    def run_whole(
        self, index: int, state: dict[Node, torch.Tensor], watch: Callable[[Node, dict[Node, Any]], None]
    ) -> list[torch.Tensor]:
        """Run one sample through the float model in memory, so that it can be differentiated, and return its outputs.

        The stream must be new. ``state`` is updated, and ``watch`` is called with each node and the values so far.
        """
        network = self._network
        values = {node: spool[index] for node, spool in self._live.items()} | state
        kept = {*network.outputs, *network.state.values()}
        for node in network.steps:
            values |= {source: network.constant(source) for source in network.sources[node] if source not in values}
            if (layer := network.layers.get(node)) and layer.is_linear and layer.base is not None:
                values[node] = layer.origin.linear(values[layer.source], layer.base.to(network.context.fit_on))
            else:
                values[node] = self._value(node, values, {node: self._weight(node)} if layer else {})
            watch(node, values)
            for source in set(network.sources[node]) - kept:
                if network.users[source][-1] is node:
                    del values[source]
        state |= {node: values[new].detach() for node, new in network.state.items() if new}
        return [values[node] for node in network.outputs]

    def _run_stage(self, end: int) -> None:
        network = self._network
        steps, self._next = network.steps[self._next : end], max(end, self._next)

        def is_read_later(node: Node) -> bool:
            return node in network.outputs or any(self._step_numbers[user] >= end for user in network.users[node])

        last_readers = {source: node for node in steps for source in network.sources[node]}
        overwritten = [target for node in steps for target in written(node) if target in self._live]
        kept = {node: Spool() for node in (*steps, *overwritten) if is_read_later(node)}
        state = {node: value.detach().clone() for node, value in network.initial_state.items() if node in last_readers}
        updates = {node: new for node in state if (new := network.state[node]) is not None}
        weights = {node: self._weight(node) for node in steps if node in network.layers}
        for index, number in enumerate(self._numbers):
            values: dict[Node, Any] = dict(state)
            for node in steps:
                for source in network.sources[node]:
                    if source not in values:
                        values[source] = self._live[source][index] if source in self._live else network.constant(source)
                try:
                    values[node] = self._value(node, values, weights)
                except Exception as error:  # The export may still be sound, and verification will tell.
                    raise CannotFitError(f"{node.target} fails on a sample with {type(error).__name__}") from error
                if self._watch:
                    self._watch(node, number, values[node])
                for source in network.sources[node]:
                    if last_readers[source] is node and source not in kept and source not in updates.values():
                        del values[source]
            state |= {node: values[new] for node, new in updates.items() if new in values}
            for node, spool in kept.items():
                spool.append(values[node])
        self._live = {node: spool for node, spool in (self._live | kept).items() if is_read_later(node)}

    def _weight(self, node: Node) -> torch.Tensor:
        layer = self._network.layers[node]
        return (layer.exact() if self._exact else layer.weight()).to(self._network.context.fit_on)

    def _value(self, node: Node, values: dict[Node, Any], weights: dict[Node, torch.Tensor]) -> Any:
        network = self._network
        if layer := network.layers.get(node):
            x, bias = (values[layer.source], layer.origin.bias if self._exact else layer.bias)
            return layer.apply(x if self._exact else layer.given(x), weights[node], bias)
        if node in network.ranges:
            x = values[network.sources[node][0]]
            return x if self._exact else network.ranges[node].round(x)
        if node in self._selections:
            axis = self._selections[node]
            positions = values[node.all_input_nodes[0]].movedim(axis, 0)
            positions = positions[(len(positions) - 1) % self._stride :: self._stride]
            return positions.unsqueeze(axis + 1) if node.target is aten.slice.Tensor else positions
        if node not in self._spread:
            return _call(node, values)
        spread = [source for source in node.all_input_nodes if source in self._spread]
        return torch.vmap(lambda *items: _call(node, values | dict(zip(spread, items, strict=True))))(
            *(values[source] for source in spread)
        )


class _SpoolView:
    """A view of the values in a spool that have the given ``numbers``."""

    def __init__(self, spool: Spool, numbers: Sequence[int]) -> None:
        self._spool, self._numbers = spool, numbers

    def __getitem__(self, index: int) -> Any:
        return self._spool[self._numbers[index]]


def _call(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = node.target
    if caches.is_update(node):
        function, args = caches.updated, ()
    return function(*args, **kwargs)


def last_position(nodes: Iterable[Node]) -> dict[Node, int]:
    """Return the nodes that select the last position of the one dynamic dimension, each with that dimension."""
    selections, sizes = dict[Node, int](), set[str]()
    for node in nodes:
        given = arguments(node)
        is_last = (node.target is aten.slice.Tensor and given["start"] == -1) or (
            node.target is aten.select.int and given["index"] == -1
        )
        if is_last and type(size := shape(given["self"])[given["dim"]]) is not int:
            selections[node] = given["dim"] % len(shape(given["self"]))
            sizes.add(str(size))
    return selections if len(sizes) == 1 else {}


def _spread_positions(network: Network) -> tuple[dict[Node, int], set[Node]]:
    """Return ``last_position`` and those nodes with all that depend on them, if all can take more positions."""
    selections = last_position(network.steps)
    spread = reached(selections, network.users.__getitem__)
    for node in spread - set(selections):
        values = (node, *network.sources[node])
        is_fixed = all(is_tensor(item) and all(type(n) is int for n in shape(item)) for item in values)
        is_convolution = node in network.layers and not network.layers[node].is_linear
        if not is_fixed or is_convolution or written(node) or node in network.state.values():
            return {}, set()
    return selections, spread


def state_is_local(network: Network) -> bool:
    """Tell whether no layer lies between a buffer's first reader and its update, as is true of a key-value cache."""
    stage, stages = 0, dict[Node, int]()
    for node in network.steps:
        stage += node in network.layers
        stages[node] = stage
    for node, new in network.state.items():
        readers = [*network.users[node], *([new] if new in stages else [])]
        if network.users[node] and len({stages[reader] for reader in readers}) > 1:
            return False
    return True
