"""Make ``as_strided`` read a flat tensor. The Edge dialect makes every tensor contiguous, which changes its result."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import writes
from etx.graph.builder import Builder
from etx.graph.nodes import arguments, calls, is_tensor

aten = torch.ops.aten


def flatten_sources(program: ExportedProgram) -> None:
    readers = (
        node
        for node in list(calls(program.graph_module))
        if node.target in (aten.as_strided.default, aten.as_strided_copy.default)
    )
    modules: set[Any] = {node.graph.owning_module for node in readers if _flatten_source(node)}
    for module in modules:
        module.recompile()


def _flatten_source(node: Node) -> bool:
    given = arguments(node)
    source = base = given["self"]
    value = source.meta["val"]
    while (earlier := writes.viewed(base)) is not None:
        base = earlier
    if base is source and value.is_contiguous():
        return False
    whole = base.meta["val"]
    if not is_tensor(base) or not all(isinstance(n, int) for n in (*whole.stride(), value.storage_offset())):
        return False
    order = sorted(range(whole.dim()), key=lambda axis: -whole.stride(axis))
    if whole.dtype != value.dtype or whole.storage_offset() or not whole.permute(order).is_contiguous():
        return False
    add, offset = Builder(node), value.storage_offset() if given["storage_offset"] is None else given["storage_offset"]
    flat = add(aten.reshape.default, add(aten.permute.default, base, order), [-1])
    node.args, node.kwargs = (flat, given["size"], given["stride"], offset), {}
    return True
