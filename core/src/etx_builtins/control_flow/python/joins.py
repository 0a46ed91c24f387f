"""Join two paths with a ``cond``, in the graph that is being traced."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.graph.nodes import same_size
from etx_builtins.control_flow import _compat
from etx_builtins.control_flow.python.sides import Body, CannotJoin, Recording, Side

aten = torch.ops.aten


def join(recording: Recording, condition: Tensor, sides: Sequence[Side], place: tuple[str, int]) -> Any:
    """Replace the nodes of both sides with one ``cond``, and return its result."""
    (first, nesting), (second, other_nesting) = (torch_compat.flatten(side.result) for side in sides)
    if nesting != other_nesting or not all(map(_are_alike, first, second)):
        raise CannotJoin("the two sides return different kinds of result")
    differing = [n for n, (a, b) in enumerate(zip(first, second, strict=True)) if torch.is_tensor(a) and a is not b]
    pairs = [(first[n], second[n]) for n in differing]
    # A cond has results of one shape. So a size that differs is padded to its bound, and returned as a number.
    keys = [{axis: str([x.shape[axis] for x in pair]) for axis in _differing_axes(*pair)} for pair in pairs]
    sizes = {
        key: [x.shape[axis] for x in pair] for pair, own in zip(pairs, keys, strict=True) for axis, key in own.items()
    }
    returned = []
    for number, side in enumerate(sides):
        with _adding_to(side, recording):
            returned.append([_pad(pair[number], pair) for pair in pairs])
            returned[-1] += [torch.full((), both[number], dtype=torch.int64) for both in sizes.values()]
    results = _cond(recording, condition, sides, returned, place)
    lengths = {key: length.item() for key, length in zip(sizes, results[len(pairs) :], strict=True)}
    for n, own, result in zip(differing, keys, results, strict=False):
        for axis, key in own.items():
            aten.sym_constrain_range(lengths[key], min=0, max=result.shape[axis])
            result = aten.slice(result, axis, 0, lengths[key])
        first[n] = result
    return torch_compat.unflatten(first, nesting)


def _are_alike(a: Any, b: Any) -> bool:
    if torch.is_tensor(a) and torch.is_tensor(b):
        return (a.dtype, a.dim()) == (b.dtype, b.dim())
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _differing_axes(a: Tensor, b: Tensor) -> list[int]:
    return [axis for axis in range(a.dim()) if not same_size(a.shape[axis], b.shape[axis])]


def _pad(x: Tensor, pair: Sequence[Tensor]) -> Tensor:
    sizes = list(x.shape)
    for axis in (axes := _differing_axes(*pair)):
        bounds = [torch_compat.size_range(item.shape[axis])[1] for item in pair]
        if None in bounds:
            raise CannotJoin("one side returns a tensor whose size has no upper bound")
        sizes[axis] = max(filter(None, bounds))
    if not axes or same_size(x.numel(), 0):
        return x.new_zeros(sizes) if axes else x
    return torch.constant_pad_nd(
        x, [end for axis in reversed(range(x.dim())) for end in (0, sizes[axis] - x.shape[axis])]
    )


@contextlib.contextmanager
def _adding_to(side: Side, recording: Recording) -> Iterator[None]:
    start = recording.last()
    yield
    side.nodes += recording.since(start)


def _cond(
    recording: Recording, condition: Tensor, sides: Sequence[Side], returned: list[list[Tensor]], place: tuple[str, int]
) -> list[Tensor]:
    operands, bodies, outputs = dict[Node, None](), list[Body](), list[list[Node]]()
    for side, tensors in zip(sides, returned, strict=True):
        with _adding_to(side, recording):
            nodes = list(map(_compat.node_of, tensors))
        recording.check(side.nodes)
        bodies.append(Body(recording, side, operands))
        outputs.append(list(map(bodies[-1].copy_of, nodes)))
    # A body writes to a copy. If the tensor is older than the module's call, as a buffer is, it then gets that copy.
    own = {*sides[0].shared.values()}
    written = list(dict.fromkeys(node for body in bodies for node in body.written if node not in own))
    outputs = [[*nodes, *map(body.copy_of, written)] for body, nodes in zip(bodies, outputs, strict=True)]
    modules = [_register(body.finish(nodes)) for body, nodes in zip(bodies, outputs, strict=True)]
    like = [*returned[0], *(node.meta["val"] for node in written)]
    results = like and _compat.record_call(torch_compat.COND, (condition, *modules, tuple(operands)), like)
    recording.discard([node for side in sides for node in side.nodes])
    if not results:
        return []
    _compat.node_of(results[0]).all_input_nodes[0].meta["stack_trace"] = 'File "{}", line {}'.format(*place)
    for node, result in zip(written, results[len(returned[0]) :], strict=True):
        _compat.record_call(aten.copy_.default, (node, result), [])
        recording.last().meta["val"] = node.meta["val"]
    return results[: len(returned[0])]


def _register(body: GraphModule) -> GraphModule:
    root = _compat.tracer().root
    root.register_module(next(name for n in itertools.count() if not hasattr(root, name := f"side_{n}")), body)
    return body


def failing_unless(checks: Sequence[tuple[Tensor, bool]], result: Any) -> Any:
    """Return ``result``, with its smallest tensor read through an index that is out of range if a check fails.

    The runtime has no assertions.
    """
    leaves, nesting = torch_compat.flatten(result)
    usable = [n for n, x in enumerate(leaves) if torch.is_tensor(x)]
    if usable:
        failures = torch.stack([~condition if answer else condition for condition, answer in checks]).long()
        n = min(usable, key=lambda n: torch_compat.typical_size(leaves[n].numel()))
        leaves[n] = leaves[n][None].index_select(0, failures.amax(0, keepdim=True))[0]
    return torch_compat.unflatten(leaves, nesting)
