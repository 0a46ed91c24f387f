"""``common/fold-norms``: fold the scale and the shift of a layer norm or an RMS norm into the linears that read it.

That saves two operations for each value, and in float16 the rounding of the scale.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from etx.graph import Constants, Editor, arguments, layer_weights, make_pass, permutation, reached, same_size, shape

aten = torch.ops.aten


@make_pass
def run(editor: Editor) -> None:
    for norm in (
        node for node in editor.graph.nodes if node.target in (aten.layer_norm.default, aten.rms_norm.default)
    ):
        given = arguments(norm)
        stored = [item for item in (given["weight"], given.get("bias")) if item is not None]
        if given["weight"] and len(given["normalized_shape"]) == 1 and all(x in editor.constants for x in stored):
            if (linears := _linears(norm, editor.constants)) and all(map(editor.may_change, (norm, *linears))):
                _fold(norm, linears, editor.constants)


def _linears(norm: Node, constants: Constants) -> list[Node]:
    """Return the readers of ``norm`` if all are linears with weights of their own, and otherwise nothing."""
    rows = reached([norm], lambda node: filter(moves_rows, node.users))
    readers = sorted({user for node in rows for user in node.users if user.target is not aten.sym_size.int} - rows)
    is_fit = all(user.target is aten.linear.default and layer_weights(user, constants) for user in readers)
    return readers if is_fit else []


def moves_rows(node: Node) -> bool:
    """Tell whether ``node`` only moves or chooses whole rows of the last axis."""
    if node.target in (aten.select.int, aten.slice.Tensor):
        return (arguments(node)["dim"] + 1) % len(shape(node.all_input_nodes[0])) != 0
    if node.target in (aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim):
        return bool(shape(node)) and same_size(shape(node)[-1], shape(node.all_input_nodes[0])[-1])
    order = permutation(node) or []
    return order[-1:] == [len(order) - 1]


def _fold(norm: Node, linears: list[Node], constants: Constants) -> None:
    given = arguments(norm)
    scale, shift = constants[given["weight"]], constants.get(given.get("bias"))
    for linear in linears:
        found, name = layer_weights(linear, constants), arguments(linear)["weight"].name
        assert found is not None
        weight, bias = found
        if shift is not None:
            bias = weight @ shift if bias is None else bias.addmv(weight, shift)
        stored = constants.add(name, weight * scale), None if bias is None else constants.add(f"{name}_bias", bias)
        linear.args, linear.kwargs = (linear.args[0], *stored), {}
    norm.args, norm.kwargs = tuple(None if name in ("weight", "bias") else x for name, x in given.items()), {}
