"""``common/indexing``: write indexing as slices, joins and lookups of whole rows.

The runtime's general kernels work out the place of every single element, and few backends take them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Match, Rule, constant_value, make_pass, op_name, shape, trace
from etx_plugin_common.substitutes import lookups

aten = torch.ops.aten
_EXPANDS = (aten.expand.default, aten.expand_as.default, aten.repeat.default)


def _is_static(*nodes: Any) -> bool:
    return all(isinstance(size, int) and size > 0 for node in nodes for size in shape(node))


def _is_free(match: Match) -> bool:
    return not match.editor.context.keeps_on_cpu(match.node) and not match.node.meta["val"].is_complex()


def _trace(match: Match, function: Any, *args: Any) -> Node:
    return trace(match.add, match.constants, function, *args)


def _rows_of(match: Match, index: Node, axis: int) -> Node:
    """Return ``index`` before it was repeated along the axes after ``axis``, if it was."""
    source: Any = index.args[0] if index.target in _EXPANDS else index
    sizes = (1,) * (len(shape(index)) - len(shape(source))) + shape(source)
    is_repeated = (
        source is not index and sizes[: axis + 1] == shape(index)[: axis + 1] and set(sizes[axis + 1 :]) <= {1}
    )
    return source if is_repeated else index


def _takes_integers(match: Match) -> bool:
    indices = [index for index in match["indices"] if index is not None]
    if not _is_free(match) or not _is_static(match["self"], match.node):
        return False
    if any(index.meta["val"].dtype not in (torch.int32, torch.int64) for index in indices):
        return False
    # The runtime has a fast path for one list of rows.
    return len(indices) > 1 or len(shape(indices[0])) != 1 or constant_value(indices[0], match.constants) is not None


def _index(match: Match) -> Node | None:
    given = {axis: index for axis, index in enumerate(match["indices"]) if index is not None}
    values = [constant_value(index, match.constants) for index in given.values()]
    sizes, places = [shape(match["self"])[axis] for axis in given], None
    if all(value is not None for value in values):
        if any(((value < -size) | (value >= size)).any() for value, size in zip(values, sizes, strict=True)):
            return None
        places = lookups.flat_places(values, sizes).reshape(-1).numpy()
    return _trace(
        match, functools.partial(lookups.index, places, list(given), shape(match.node)), match["self"], *given.values()
    )


def _select_constant(match: Match) -> Node | None:
    places = constant_value(match["index"], match.constants)
    if places is None or not lookups.has_better_form(shape(match["self"]), match["dim"], places.reshape(-1).numpy()):
        return None
    return _trace(
        match, functools.partial(lookups.take, axis=match["dim"], places=places.reshape(-1).numpy()), match["self"]
    )


def _gather(match: Match) -> Node | None:
    sizes, axis = shape(match["self"]), match["dim"] % len(shape(match["self"]))
    own = shape(match["index"])
    rows = _rows_of(match, match["index"], axis)
    if rows is match["index"] or own[:axis] + own[axis + 1 :] != sizes[:axis] + sizes[axis + 1 :]:
        return None
    return _trace(match, functools.partial(lookups.gather_rows, axis, own), match["self"], rows)


def _assigns_a_stretch(match: Match) -> bool:
    """State is left alone, since other passes and the runtime update it in place."""
    is_plain = match.arguments.get("step", 1) == 1 and all(not isinstance(x, Node) for x in match.node.args[2:])
    return (
        is_plain and _is_static(*match.node.all_input_nodes) and match["self"].op != "placeholder" and _is_free(match)
    )


def _assign(match: Match) -> Node:
    axis, source = match["dim"], match["src"]
    start = slice(match.arguments.get("start", match.arguments.get("index")), None).indices(shape(match.node)[axis])[0]
    # Assignment copies into the old part, which the result then no longer depends on.
    source = source.args[1] if op_name(source) in ("aten.copy.default", "aten.fill.Tensor") else source
    return _trace(match, functools.partial(lookups.assign, axis, start, shape(match["src"])), match["self"], source)


def _reduce_by_constants(match: Match) -> Node | None:
    """Rewrite a scatter of whole rows to constant places."""
    given, x = match.arguments, match["self"]
    source, axis = given.get("source", given.get("src")), given["dim"] % len(shape(x))
    index, reduce = constant_value(given["index"], match.constants), given.get("reduce", "sum")
    if index is None or reduce == "prod" or given.get("alpha", 1) != 1 or x.meta["val"].dtype != torch.float32:
        return None
    if "src" in given:
        rows = index.movedim(axis, 0).reshape(index.shape[axis], -1)
        if index.shape != shape(source) or not (rows == rows[:, :1]).all():
            return None
        index = rows[:, 0]
    others = [sizes[:axis] + sizes[axis + 1 :] for sizes in (shape(x), shape(source))]
    if others[0] != others[1] or index.min() < 0 or index.max() >= shape(x)[axis]:
        return None
    places = torch.arange(shape(source)[axis])
    if source.target is aten.index_select.default and source.args[1] % len(shape(x)) == axis:
        if (earlier := constant_value(source.args[2], match.constants)) is not None:
            source, places = source.args[0], earlier.reshape(-1)
    is_zero = x.target in (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
    groups = lookups.Groups(index.reshape(-1).numpy(), places.numpy(), shape(x)[axis])
    function = functools.partial(groups.reduce, axis, reduce, given.get("include_self", True), is_zero)
    return trace(Builder(match.node, prefer_float=True), match.constants, function, x, source)


def _has_fixed_sizes(match: Match) -> bool:
    return _is_free(match) and _is_static(match.node, *match.node.all_input_nodes) and bool(shape(match["self"]))


_SCATTERS = [aten.index_add.default, aten.index_reduce.default, aten.scatter_add.default, aten.scatter_reduce.two]
run = make_pass(
    Rule(aten.index_select.default, _select_constant, where=_has_fixed_sizes),
    Rule(aten.index.Tensor, _index, where=_takes_integers),
    Rule(aten.gather.default, _gather, where=_has_fixed_sizes),
    Rule([aten.slice_scatter.default, aten.select_scatter.default], _assign, where=_assigns_a_stretch),
    Rule(_SCATTERS, _reduce_by_constants, where=_has_fixed_sizes),
)
