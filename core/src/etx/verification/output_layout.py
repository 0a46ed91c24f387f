"""Find which elements of an output are padding, and which piece of a final ``cat`` or ``stack`` each came from."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.nodes import JOINS, is_pointwise, is_tensor, op_name, shape
from etx.job.method import Method

# These operators move or select the elements of their first argument, whatever their values are.
_MOVES = {
    *("permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "flip", "roll", "repeat"),
    *("select", "slice", "narrow", "pixel_shuffle", "pixel_unshuffle"),
}
# These operators keep the elements in the same order.
_RESHAPES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "_unsafe_view"),
    *("contiguous", "clone", "alias", "detach", "dropout", "to", "_to_copy", "type_as"),
    *("quantize_per_tensor", "dequantize_per_tensor"),
}
_MAX_DEPTH = 32


@dataclass(frozen=True)
class OutputLayout:
    """The layout of one output, as far as it matters to a comparison.

    ``real`` covers the output's first axes, and is false at padding. ``pieces`` has each element's piece number.
    """

    real: torch.Tensor | None = None
    pieces: torch.Tensor | None = None

    def counted(self, values: torch.Tensor) -> torch.Tensor:
        """Return a mask in the shape of ``values`` that is true wherever there is no padding."""
        if self.real is None:
            return torch.ones((), dtype=torch.bool).expand(values.shape)
        return self.real[(..., *[None] * (values.dim() - self.real.dim()))].expand(values.shape)


def layouts_of(method: Method, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[OutputLayout]:
    """Return the padding and the pieces of each output of one call."""
    named = dict(zip((spec.name for spec in method.signature.inputs), inputs, strict=True))
    program = method.first_graph
    sizes = {
        torch_compat.size_expression(size): actual
        for node, tensor in zip(programs.user_inputs(program), inputs, strict=True)
        for size, actual in zip(shape(node), tensor.shape, strict=True)
        if isinstance(size, torch.SymInt)
    }
    found = []
    for spec, node, output in zip(method.signature.outputs, programs.user_outputs(program), outputs, strict=True):
        mask, pieces = named.get(method.model.padding.get(spec.name, "")), None
        if output.is_floating_point():
            with contextlib.suppress(TypeError):  # Some size depends on the data.
                pieces = _Pieces(sizes).of(node, _MAX_DEPTH)
        real = mask != 0 if mask is not None and output.shape[: mask.dim()] == mask.shape else None
        found.append(OutputLayout(real, pieces if pieces is not None and pieces.shape == output.shape else None))
    return found


class _Pieces:
    """This replays the last operators of a graph on the numbers of the pieces, in place of their values."""

    def __init__(self, sizes: dict[Any, int]) -> None:
        import sympy

        solved = [sympy.solve(size - actual, dict=True) for size, actual in sizes.items() if not size.is_Symbol]
        self._sizes = {key: value for found in solved for item in found for key, value in item.items()}
        self._sizes |= {size: sympy.Integer(actual) for size, actual in sizes.items() if size.is_Symbol}
        self._known: dict[Node, torch.Tensor | None] = {}
        self._count = 0

    def of(self, node: Any, steps: int) -> torch.Tensor | None:
        if not (steps and is_tensor(node) and node.op == "call_function" and node.args):
            return None
        if node not in self._known:
            self._known[node] = self._replay(node, steps - 1)
        return self._known[node]

    def _replay(self, node: Any, steps: int) -> torch.Tensor | None:
        name = op_name(node).rpartition(".")[0].partition(".")[2]
        if name in JOINS:
            return self._call(node, [self._number_piece(part, steps) for part in node.args[0]])
        if is_pointwise(node):
            # When two tensors are combined, as in a residual sum, the pieces of either no longer describe the result.
            sources = [source for source in node.all_input_nodes if source.op == "call_function" and is_tensor(source)]
            found = self.of(sources[0], steps) if len(sources) == 1 else None
            return None if found is None else found.expand(self._shape(node))
        if name not in _MOVES | _RESHAPES or (found := self.of(node.args[0], steps)) is None:
            return None
        return self._call(node, found) if name in _MOVES else found.reshape(self._shape(node))

    def _number_piece(self, part: Node, steps: int) -> torch.Tensor:
        if (inner := self.of(part, steps)) is not None:
            return inner
        self._count += 1
        return torch.tensor(self._count - 1).expand(self._shape(part))

    def _call(self, node: Any, first: Any) -> torch.Tensor:
        rest, named = torch.fx.map_arg((node.args[1:], node.kwargs), lambda source: self._size(source.meta["val"]))
        return node.target(first, *rest, **named)

    def _shape(self, node: Node) -> list[int]:
        return [self._size(size) for size in shape(node)]

    def _size(self, size: Any) -> int:
        return int(torch_compat.size_expression(size).xreplace(self._sizes)) if isinstance(size, torch.SymInt) else size
