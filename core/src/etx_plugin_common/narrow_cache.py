"""``common/narrow-cache``: store a key-value cache in fewer bits, which saves memory and the time to read it.

The recipe's option ``cache_bits`` says how many. With 16, the cache is float16. With 8, the values are int8 in a range
that the samples show, and the keys stay in float16, because a few of their channels are far larger than the rest.
Attention is still computed in float32.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, PassResult, make_pass, permutation
from etx_plugin_common import _compat
from etx_plugin_common.simulation import caches
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.samples import Samples

aten = torch.ops.aten
_VIEWS = (aten.slice.Tensor, aten.reshape.default, aten.clone.default)
_LARGEST_HALF = torch.finfo(torch.float16).max
_ROWS, _FEWEST_SAMPLES, _FEWEST_VALUES = 1024, 8, 2**14
# The int8 range reaches this many times the largest value of the samples.
_HEADROOM = 1.25


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    bits, names = getattr(context.options, "cache_bits", 32), program.graph_signature.inputs_to_buffers

    def step(editor: Editor) -> None:
        found: dict[Node, list[Node]] = {}
        for update in filter(caches.is_update, editor.graph.nodes):
            cache = update.kwargs["cache"]
            if context.shares_tensors or context.came_quantized or context.keeps_float(update):
                editor.decline(update, "it is shared with another method, or is to keep its numbers")
            elif names.get(cache.name) in program.state_dict and (stored := _stored(update)):
                found[update] = [cache, *stored]
            else:
                editor.decline(update, "its cache is not float32, or is not read by one matrix product alone")
        values = [update for update, stored in found.items() if bits == 8 and _holds_values(stored[-1])]
        scales = _scales(program, editor, context, values) if values else {}
        for update, stored in found.items():
            name = names[stored[0].name]
            scale = None if program.state_dict[name].any() else scales.get(update)
            program.state_dict[name] = program.state_dict[name].to(torch.int8 if scale else torch.float16)
            _narrow(update, stored, scale)

    return make_pass(step, functional=False)(program, context) if bits < 32 else PassResult(program, False)


def _readers(node: Node) -> list[Node]:
    """Return the users of ``node``, without those that only store the state."""
    return [user for user in node.users if user.op != "output" and user.target is not aten.copy_.default]


def _moves_after(node: Node) -> list[Node]:
    """Return ``node`` and the views and transposes that follow it one after another, each with no other reader."""
    found = [node]
    while len(readers := _readers(found[-1])) == 1 and (readers[0].target in _VIEWS or permutation(readers[0])):
        found += readers
    return found


def _stored(update: Any) -> list[Node]:
    """Return the updated cache and its filled part's views, or nothing unless one matrix product alone reads them."""
    found, cache = [user for user in update.users if user.target is operator.getitem], update.kwargs["cache"]
    if len(found) != 1 or _readers(cache) != [update] or cache.meta["val"].dtype != torch.float32:
        return []
    moves = _moves_after(found[0])
    is_product = [reader.target for reader in _readers(moves[-1])] == [aten.bmm.default]
    return list(itertools.takewhile(lambda node: not permutation(node), moves)) if is_product else []


def _holds_values(stored: Node) -> bool:
    """Tell whether the cache's rows reach their product as rows. Keys are transposed first."""
    return all(order[-1] == len(order) - 1 for order in filter(None, map(permutation, _moves_after(stored))))


def _scales(program: ExportedProgram, editor: Editor, context: etx.Context, updates: list[Node]) -> dict[Node, float]:
    """Return the int8 step for each of the ``updates`` whose range the samples show."""
    sources: dict[Any, Node] = {update.kwargs["value"]: update for update in updates}
    largest, counts = dict.fromkeys(updates, 0.0), dict.fromkeys(updates, 0)

    def watch(node: Node, _: int, value: Any) -> None:
        if (update := sources.get(node)) and value.numel():
            largest[update] = max(largest[update], float(value.abs().nan_to_num(torch.inf).max()))
            counts[update] += value.numel()

    with contextlib.suppress(CannotFitError), torch.no_grad():
        network = Network(program, editor, context)
        # Only a norm keeps the values of other inputs in the same range. A model whose tokens pass one gets no probes.
        if not (samples := Samples(network, _ROWS, _FEWEST_SAMPLES)).probes:
            samples.stream(False, 0, watch).run(max(updates))
    shown = (update for update in updates if counts[update] >= _FEWEST_VALUES and largest[update] < _LARGEST_HALF)
    return {update: largest[update] * _HEADROOM / 127 for update in shown}


def _narrow(update: Any, stored: list[Node], scale: float | None) -> None:
    """Convert the new values before ``update``, and the filled part after ``stored``. int8 needs a ``scale``."""
    reader, dtype, grid = (
        _readers(stored[-1])[0],
        torch.int8 if scale else torch.float16,
        (scale, 0, -128, 127, torch.int8),
    )
    if scale:
        value = Builder(update)(
            torch.ops.quantized_decomposed.quantize_per_tensor.default, update.kwargs["value"], *grid
        )
    else:
        _clamp(update)
        value = Builder(update)(_compat.CAST, update.kwargs["value"], dtype=dtype)
    update.update_kwarg("value", value)
    for node in (*stored, *(user for user in stored[0].users if user is not update)):
        node.meta["val"] = node.meta["val"].to(dtype)
    update.meta["val"] = (None, stored[1].meta["val"])
    if scale:
        wide = Builder(reader)(torch.ops.quantized_decomposed.dequantize_per_tensor.default, stored[-1], *grid)
    else:
        wide = Builder(reader)(_compat.CAST, stored[-1], dtype=torch.float32)
    reader.replace_input_with(stored[-1], wide)


def _clamp(update: Any) -> None:
    """Keep infinities out of the cache, where they would spoil later texts too. A backend fuses this into a layer."""
    moved, source = update, update.kwargs["value"]
    while len(source.users) == 1 and (source.target is aten.reshape.default or permutation(source) is not None):
        moved, source = source, source.args[0]
    moved.replace_input_with(source, Builder(moved)(aten.hardtanh.default, source, -_LARGEST_HALF, _LARGEST_HALF))
