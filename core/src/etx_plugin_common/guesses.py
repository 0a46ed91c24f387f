"""``common/guesses``: let a language model give the logits of its last few tokens, so that one call can check guesses.

A caller asks for that by giving ``-1 - position`` as the position. The result then has a row for each of the call's
last 8 tokens. Any other call is as before, and costs no more.

The graph computes its last layers for the last token alone. Here each of those nodes gets a new first axis.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

import etx
from etx.graph import (
    Builder,
    Editor,
    PassResult,
    arguments,
    is_pointwise,
    is_tensor,
    make_pass,
    op_name,
    permutation,
    reached,
    shape,
    trace,
)
from etx_plugin_common.simulation import caches
from etx_plugin_common.simulation.stream import last_position

aten = torch.ops.aten
_MOST_ROWS = 8
# These only give their first argument another shape.
_RESHAPES = (aten.reshape.default, aten.select.int, aten.slice.Tensor, aten.unsqueeze.default, aten.squeeze.dim)
# These treat every row alike, if their ``dim`` counts from the end.
_BY_ROW = {
    *(aten.linear.default, aten.matmul.default, aten.embedding.default, aten.layer_norm.default, aten.rms_norm.default),
    *(aten.to.dtype, aten.clone.default, aten.cat.default, aten.topk.default, aten.scatter_add.default, aten.mean.dim),
    operator.getitem,
}


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    def step(editor: Editor) -> None:
        inputs = [node for node in editor.graph.find_nodes(op="placeholder") if node.name in names]
        (output,), selections = editor.graph.find_nodes(op="output"), last_position(editor.graph.nodes)
        if len(context.methods) > 1 or len(inputs) != 2 or not selections or not _is_decoder(*inputs):
            return
        tail = sorted(reached(selections, lambda node: node.users) - {output})
        results = [node for node in tail if output in node.users]
        unfit = next((node for node in tail if node not in selections and not _can_widen(node)), None)
        if unfit or len(results) != 1 or shape(results[0])[:-1] != (1,):
            editor.decline(unfit or output, "what follows the last token's selection cannot take several tokens")
        else:
            _read_true_position(inputs[1])
            indices = trace(Builder(tail[0]), editor.constants, _indices, *inputs)
            output.replace_input_with(results[0], _widen(tail, selections, indices))

    names = program.graph_signature.user_inputs
    return make_pass(step, functional=False)(program, context)


def _is_decoder(tokens: Node, position: Node) -> bool:
    """Tell whether the inputs are a row of tokens and the position at which a cache stores them."""
    if any(not is_tensor(node) or node.meta["val"].dtype != torch.int64 for node in (tokens, position)):
        return False
    is_stored = any(map(caches.is_update, reached([position], lambda node: node.users)))
    is_read = any(user.target is aten.item.default for user in position.users)
    return is_stored and is_read and len(shape(tokens)) == 2 and list(map(str, shape(position))) == ["1"]


def _can_widen(node: Node) -> bool:
    values = node.meta.get("val")
    if is_tensor(node) and not all(type(size) is int for size in shape(node)):
        return False
    if node.target in _RESHAPES:
        return values.numel() == node.all_input_nodes[0].meta["val"].numel()  # type: ignore[union-attr]
    is_conversion = op_name(node).startswith("quantized_decomposed.") and op_name(node).endswith(".tensor")
    return (
        node.target in _BY_ROW or is_conversion or is_pointwise(node) or permutation(node) is not None or not node.users
    )


def _indices(tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """Return the indices of the tokens that get logits."""
    wanted = ((position < 0).long() * tokens.shape[1]).clamp(1, _MOST_ROWS)
    rows: Any = wanted.item()
    torch.sym_constrain_range(rows, min=1, max=_MOST_ROWS)
    return torch.arange(rows) + tokens.shape[1] - wanted


def _read_true_position(position: Node) -> None:
    add = Builder(next(node for node in position.graph.nodes if node.op == "call_function"))
    readers, start = list(position.users), add(aten.maximum.default, position, add(aten.bitwise_not.default, position))
    for reader in readers:
        reader.replace_input_with(position, start)


def _widen(tail: list[Node], selections: dict[Node, int], indices: Node) -> Node:
    """Insert a copy of ``tail`` with a first axis for the tokens at ``indices``, and return its logits."""
    wide: dict[Node, Node] = {}
    for node in (node for node in tail if node.users):
        add, source = Builder(node), node.all_input_nodes[0]
        if node in selections:
            axis = selections[node]
            order = [axis, *(other for other in range(len(shape(source))) if other != axis)]
            chosen = add(aten.index_select.default, source, axis, indices)
            is_first = all(type(size) is int and size == 1 for size in shape(source)[:axis])
            wide[node] = add.reshape(
                chosen if is_first else add(aten.permute.default, chosen, order), [-1, *shape(node)]
            )
        elif node.target in _RESHAPES:
            wide[node] = add.reshape(wide[source], [-1, *shape(node)])
        elif (moved := permutation(node)) is not None:
            wide[node] = add(aten.permute.default, wide[source], [0, *(axis + 1 for axis in moved)])
        else:
            wide[node] = _by_row(add, node, wide)
            wide[node].meta["custom"] = dict(node.meta.get("custom", {}))
    return add.reshape(wide[node], [-1, shape(node)[-1]])


def _by_row(add: Builder, node: Node, wide: dict[Node, Node]) -> Node:
    def widened(source: Node) -> Node:
        if source not in wide or not is_pointwise(node):
            return wide.get(source, source)
        return add.reshape(
            wide[source], [(wide[source], 0), *[1] * (len(shape(node)) - len(shape(source))), *shape(source)]
        )

    def from_the_end(name: str, value: Any) -> Any:
        if name != "dim":
            return value
        rank = len(shape(node.all_input_nodes[0]))
        return value % rank - rank if isinstance(value, int) else [axis % rank - rank for axis in value]

    if node.target is operator.getitem:
        return add(node.target, *map_arg(node.args, widened))
    given = [from_the_end(name, map_arg(value, widened)) for name, value in arguments(node).items()]
    named = dict(zip(arguments(node), given, strict=True))
    return add(node.target, *given[: len(node.args)], **{name: named[name] for name in node.kwargs})
