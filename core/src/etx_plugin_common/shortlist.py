"""``common/shortlist``: a language model's output layer scores every token in 4 bits, and the best few in 8.

The weights are stored as two halves. The first is the layer in 4 bits, and the second is what that got wrong, again in
4 bits. A step reads all of the first half, and only the best tokens' rows of the second. The other tokens have little
of the probability, so their errors hardly count. An embedding table with the same weights is looked up in both halves,
and takes no room of its own.
"""

from __future__ import annotations

import contextlib
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Constants, arguments, mark, shape
from etx_plugin_common.fitting import promotion
from etx_plugin_common.fitting.halves import Halves, split
from etx_plugin_common.fitting.start import fitting_pass
from etx_plugin_common.simulation import grids, rotation
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.samples import Samples

aten = torch.ops.aten
_BEST_TOKENS = 128
_ROWS, _FEWEST_SAMPLES = 3072, 12


@fitting_pass
def run(network: Network) -> None:
    # A later method may have the same table, as a translator's encoder does.
    known: list[tuple[torch.Tensor, Halves]] = network.context.state.setdefault("common/shortlist", [])
    stored: dict[Halves, _Stored] = {}
    if layer := network.output_layer:
        assert layer.rounded is not None
        halves = split(layer.exact(), layer.rounded.grid, _inputs(network, layer), network.context.fit_on)
        known.append((layer.exact(), halves))
        stored[halves] = _Stored.of(halves, network.constants)
        _score(network, layer, halves, stored[halves])
    for lookup in network.editor.graph.find_nodes(op="call_function", target=aten.embedding.default):
        table = network.constants.get(lookup.args[0], torch.empty(0))
        tied = next((found for weight, found in known if table.dtype == weight.dtype and table.equal(weight)), None)
        if tied and _may_round(network, lookup):
            stored[tied] = stored.get(tied) or _Stored.of(tied, network.constants)
            network.editor.replace(lookup, _look_up(lookup, tied, stored[tied], network.constants))
    # Any other layer that is tied to a table shares its 8 bits, which is smaller than 4 more, and more accurate.
    for layer in network.layers.values():
        if layer.rounded and layer.is_linear and layer.rounded.grid.bits < 8 and network.is_tied(layer):
            layer.rounded = promotion.int8_grid(layer).nearest(layer.exact()).packed()


def _may_round(network: Network, lookup: Node) -> bool:
    return getattr(network.context.options, "quantize_embeddings", True) and not network.context.keeps_float(lookup)


def _inputs(network: Network, layer: Layer) -> torch.Tensor | None:
    """Return rows of what the layer receives from the rounded layers before it, or None if there are no samples."""
    with contextlib.suppress(CannotFitError):
        samples = Samples(network, _ROWS, _FEWEST_SAMPLES)
        (stream := samples.stream(False, 1)).run(layer.node)
        rows = torch.cat([x.reshape(-1, x.shape[-1]) for _, x in samples.of(stream, layer.source, -1)])
        return rows if rows.isfinite().all() else None
    return None


@dataclass(frozen=True)
class _Stored:
    """The constants of one graph. Each half is a table of codes, two in a byte, with a table of scales."""

    coarse: tuple[Node, Node]
    fine: tuple[Node, Node]
    rotation: Node

    @staticmethod
    def of(halves: Halves, constants: Constants) -> _Stored:
        def add(half: grids.Rounded) -> tuple[Node, Node]:
            # These are the very bytes that XNNPACK has for a 4-bit layer, so the first half is stored only once.
            nibbles = (half.codes + 8).view(torch.uint8)
            codes = constants.add("half_codes", nibbles[:, 1::2] << 4 | nibbles[:, ::2])
            return codes, constants.add("half_scales", half.scales[:, 0], is_weight=False)

        matrix = constants.add("rotation", rotation.matrix(halves.block), is_weight=False)
        return _Stored(add(halves.coarse), add(halves.fine), matrix)


def _codes(add: Builder, table: Node, indices: Any) -> Node:
    """Insert the lookup of rows of codes, and return it. A row has its even columns first, and then the odd ones."""
    pairs = add(aten.to.dtype, add(aten.embedding.default, table, indices), torch.float32)
    high = add(aten.floor.default, add(aten.mul.Tensor, pairs, 1 / 16))
    both = add(aten.cat.default, [add(aten.sub.Tensor, pairs, add(aten.mul.Tensor, high, 16.0)), high], -1)
    return add(aten.sub.Tensor, both, 8.0)


def _swap_axes(add: Builder, x: Node, sizes: list[int]) -> Node:
    """Insert a transpose of each row of ``x``, seen as a matrix of these ``sizes``, and return it."""
    swapped = add(aten.transpose.int, add.reshape(x, [-1, *sizes]), 1, 2)
    return add.reshape(swapped, [(x, axis) for axis in range(len(shape(x)))])


def _look_up(lookup: Node, halves: Halves, stored: _Stored, constants: Constants) -> Node:
    add, indices = Builder(lookup), lookup.args[1]
    parts = (
        add(aten.mul.Tensor, _codes(add, codes, indices), add(aten.embedding.default, scales, indices))
        for codes, scales in (stored.coarse, stored.fine)
    )
    rows = _swap_axes(add, add(aten.add.Tensor, *parts), [2, len(halves.factors) // 2])
    rows = add(aten.mul.Tensor, rotation.insert(add, rows, stored.rotation), constants.add("factors", halves.factors))
    return add(aten.add.Tensor, rows, constants.add("mean_row", halves.mean_row))


def _score(network: Network, layer: Layer, halves: Halves, stored: _Stored) -> None:
    """Give the layer the coarse half, and correct its best results with the fine half."""
    node, constants, made = layer.node, network.constants, list[Node]()

    def prepare(add: Builder, x: Node) -> Node:
        x = add(aten.sub.Tensor, x, constants.add("mean_input", halves.mean_input))
        made.append(
            rotation.insert(add, add(aten.mul.Tensor, x, constants.add("factors", halves.factors)), stored.rotation)
        )
        return made[0]

    network.change_input([layer], prepare)
    del network.layers[node]
    given, bias = arguments(node), halves.bias if layer.bias is None else halves.bias + layer.bias
    weight = grids.write(halves.coarse, given["weight"], node, constants)
    add, width = Builder(node), len(halves.factors)
    scores = add(aten.linear.default, given["input"], weight, constants.add(f"{node.name}_bias", bias))
    best = add(operator.getitem, add(aten.topk.default, scores, _BEST_TOKENS, -1, True, False), 1)
    x = add(aten.unsqueeze.default, _swap_axes(add, made[0], [width // 2, 2]), -1)
    rest = add(aten.matmul.default, _codes(add, stored.fine[0], best), x)
    rest = add.reshape(add(aten.mul.Tensor, rest, add(aten.embedding.default, stored.fine[1], best)), shape(best))
    common = add(aten.linear.default, layer.source, constants.add("mean_row", halves.mean_row[None], is_weight=False))
    corrected = add(aten.scatter_add.default, scores, -1, best, rest)
    network.editor.replace(node, add(aten.add.Tensor, corrected, common))
    # A draft that puts the layer back in float gives it both halves, and then leaves the correction out.
    network.remember(scores, lambda _: (halves.coarse.values() + halves.fine.values(), bias))
    mark(corrected, "etx_corrects_rounding")
