"""Give the reason, if there is one, why Core ML cannot have a node, or why a tensor cannot enter or leave it."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from etx.graph import get_mark, is_tensor
from etx_plugin_coreml import _compat, marks
from etx_plugin_coreml.evaluation.partition import PASSABLE
from etx_plugin_coreml.lowering import nodes, rewrites, sizes

_NARROW = (torch.uint8, torch.int8, torch.int16)
_TYPES = (torch.float32, torch.float16, torch.int64, torch.int32, torch.bool, *_NARROW)
_MOVES = {
    *nodes.RESHAPES,
    *("permute_copy", "expand_copy", "slice_copy", "select_copy", "split_with_sizes_copy", "cat", "flip", "repeat"),
    *("embedding", "index", "index_select", "gather", "quantize_per_tensor"),
}


def refusal(node: Node) -> str | None:
    """Return the reason as users will read it in the manifest. It covers the sizes and weights that the node reads."""
    if node.target is operator.getitem:
        return refusal(node.all_input_nodes[0])
    return get_mark(node, marks.REFUSAL) or next(filter(None, map(_own_refusal, nodes.with_attached(node))), None)


def _own_refusal(node: Node) -> str | None:
    kind, results = nodes.kind(node), nodes.tensors(node)
    if node.op != "call_function" or not (results or nodes.is_size(node)):
        return "it gives no tensor"
    if not (rewrites.has(node) or nodes.is_weight(node) or _compat.has_translation(node)):
        return "coremltools has no such operator"
    if any(not nodes.tensors(source) and not nodes.is_size(source) for source in node.all_input_nodes):
        return "it reads a number that is known only as the program runs"
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return "Core ML would draw other random numbers"
    inputs = (
        [] if nodes.is_weight(node) else [source.meta["val"] for source in node.all_input_nodes if is_tensor(source)]
    )
    all_sizes = [size for value in (*inputs, *results) for size in value.shape]
    if any(_compat.example_size(size) is None for size in (all_sizes if results else [node.meta["val"]])):
        return "a size depends on values"
    if nodes.is_size(node):
        return "it reads the size of a tensor that Core ML holds flat" if any(map(is_flat, inputs)) else None
    # PyTorch itself adds empty results to some norms, which nothing reads.
    read = [*inputs, *(results if is_tensor(node) else [x for user in node.users for x in nodes.tensors(user)])]
    if any(sizes.may_be_zero(size) for value in read for size in value.shape):
        return "a tensor may be empty"
    if unknown := [value.dtype for value in read if value.dtype not in _TYPES]:
        return f"Core ML has no {str(unknown[0]).removeprefix('torch.')}"
    if results[0].dtype in _NARROW and kind not in _MOVES:
        return "Core ML's integers would not wrap around as these do"
    if results[0].dtype == torch.float16 and (kind not in nodes.CASTS or any(x.op != "output" for x in node.users)):
        return "the model computes it in float16 itself, and Core ML may not keep that rounding"
    if any(map(is_flat, read)):
        is_static = all(isinstance(size, int) for size in all_sizes)
        if not is_static or kind not in {*nodes.RESHAPES, *nodes.CASTS, "permute_copy"}:
            return "a tensor has more than five axes"
    return None


def is_flat(value: torch.Tensor) -> bool:
    return value.dim() > nodes.MOST_AXES


def refusal_to_pass(node: Node) -> str | None:
    """Return the reason why the runtime cannot pass the node's result to or from Core ML, or None."""
    if not is_tensor(node):
        return "ExecuTorch passes Core ML only tensors"
    value = node.meta["val"]
    if is_flat(value):
        return "a tensor has more than five axes"
    if value.dtype not in PASSABLE:
        return f"ExecuTorch cannot pass {str(value.dtype).removeprefix('torch.')} to or from Core ML"
    if any(_compat.example_size(size) is None for size in value.shape):
        return "a size depends on values"
    return None if value.dim_order() == tuple(range(value.dim())) else "a tensor is not contiguous in memory"
