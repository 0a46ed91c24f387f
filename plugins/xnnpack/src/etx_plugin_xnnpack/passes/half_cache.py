"""``xnnpack/half-cache``: a key-value cache in float16, which halves its memory and the time to read it.

Attention is still computed in float32. The pass runs after fitting, as the rounding of any other tensor does.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, PassResult, make_pass, op_name, permutation
from etx_plugin_xnnpack import _compat

aten = torch.ops.aten
_UPDATES = ("llama::update_cache", "llama::update_cache_with_indices")
_READS = (aten.slice.Tensor, aten.reshape.default)
_LARGEST = torch.finfo(torch.float16).max


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    def step(editor: Editor) -> None:
        for update in filter(_is_update, list(editor.graph.nodes)):
            cache: Any = update.kwargs["cache"]
            name = program.graph_signature.inputs_to_buffers.get(cache.name)
            if name not in program.state_dict or len(cache.users) > 1 or cache.meta["val"].dtype != torch.float32:
                continue
            if context.shares_tensors or context.keeps_float(update):
                editor.decline(update, "another method shares its state, or --keep-float names it")
            elif (stored := _stored(update)) is None:
                editor.decline(update, "the cache is not read by xnnpack/cached-attention's products alone")
            else:
                program.state_dict[name] = program.state_dict[name].half()
                _halve(update, [cache, *stored])

    if getattr(context.options, "cache_bits", 32) != 16 or not any(map(_is_update, program.graph.nodes)):
        return PassResult(program, False)
    program = make_pass()(program, context).program  # The caches are then returned, and not written to.
    return make_pass(step, functional=False)(program, context)


def _is_update(node: Any) -> bool:
    return op_name(node) == "auto_functionalized" and node.args[0].name() in _UPDATES


def _stored(update: Node) -> list[Node] | None:
    """Return the updated cache and the slices and views through which one product reads it, or None."""
    found = [user for user in update.users if user.target is operator.getitem]
    while len(readers := [user for user in found[-1].users if user.op != "output"]) == 1:
        if readers[0].target not in _READS:
            is_product = aten.bmm.default in (readers[0].target, *(user.target for user in readers[0].users))
            return found if is_product else None
        found += readers
    return None


def _halve(update: Node, stored: list[Node]) -> None:
    value: Any = update.kwargs["value"]
    # XNNPACK fuses a clamp into the layer before it.
    moved, source = update, value
    while len(source.users) == 1 and (source.target is aten.reshape.default or permutation(source) is not None):
        moved, source = source, source.args[0]
    moved.replace_input_with(source, Builder(moved)(aten.hardtanh.default, source, -_LARGEST, _LARGEST))
    update.update_kwarg("value", Builder(update)(_compat.ATEN_CAST, update.kwargs["value"], dtype=torch.float16))
    for node in stored:
        node.meta["val"] = node.meta["val"].half()
    update.meta["val"] = (None, stored[1].meta["val"])
    (reader,) = (user for user in stored[-1].users if user.op != "output")
    reader.replace_input_with(stored[-1], Builder(reader)(_compat.ATEN_CAST, stored[-1], dtype=torch.float32))
