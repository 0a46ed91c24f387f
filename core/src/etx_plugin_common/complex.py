"""``common/complex``: represent complex values as pairs of real tensors.

ExecuTorch has almost no kernels for complex values, and no backend takes them. A complex input or output keeps its
dtype.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, PassResult, arguments, make_pass, op_name, prefer_float, trace
from etx_plugin_common.pairs import arithmetic, fourier, spectrograms
from etx_plugin_common.pairs.arithmetic import Pair

# Up to this length, a matrix product is faster than the FFT kernel and the copies around it.
_LONGEST_MATRIX = 64
# The operators that may lie between a spectrum and its logarithm, as in a power, a filter bank and a floor.
_BEFORE_LOGARITHM = {
    *("pow", "square", "mul", "div", "add", "sqrt", "sum", "mean", "clamp", "clamp_min", "maximum", "to", "contiguous"),
    *("slice", "transpose", "permute", "t", "reshape", "squeeze", "unsqueeze"),
    *("matmul", "mm", "bmm", "linear", "einsum"),
}


def _name(node: Node) -> str:
    return op_name(node).removeprefix("aten.").removeprefix("etx.").partition(".")[0]


def _values(node: Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_complex(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in _values(node))


def _is_rewritten(node: Node) -> bool:
    is_transform = _name(node).startswith("fft_") and not _name(node).endswith(("shift", "freq"))
    is_touched = _is_complex(node) or any(map(_is_complex, node.all_input_nodes)) or is_transform
    return node.op in ("call_function", "output") and (is_touched or _name(node) in ("stft", "istft"))


class _Rewriter:
    """A rewriter that replaces each complex operator of one graph with its form for pairs."""

    def __init__(self, editor: Editor, longest_matrix: int) -> None:
        self._editor, transforms = editor, fourier.Fourier(longest_matrix)
        self._forms = arithmetic.FORMS | fourier.forms(transforms) | spectrograms.forms(transforms)
        # The real and imaginary parts of each complex node, and the nodes that now exist only as those parts.
        self._pairs: dict[Node, Any] = {}
        self._replaced: set[Node] = set()

    def run(self) -> None:
        for node in list(filter(_is_rewritten, self._editor.graph.nodes)):
            form = self._forms.get(_name(node))
            if node.target is operator.getitem and node.args[0] in self._replaced:
                self._finish(node, self._pairs[node.all_input_nodes[0]][node.args[1]])
            elif form is None or node.target is torch.ops.aten.view.dtype:
                self._leave(node)
            else:
                parts = functools.partial(self._parts, node)
                values = torch.fx.map_arg(tuple(arguments(node).values()), parts)
                self._finish(node, self._trace(node, functools.partial(form, node.target), *_with_plain_lists(values)))

    def _trace(self, before: Node, function: Any, *values: Any) -> Any:
        # Quantization would lose a spectrum's weak frequencies beside its strong ones.
        return trace(Builder(before, prefer_float=True), self._editor.constants, function, *values)

    def _parts(self, reader: Node, node: Node) -> Any:
        """Return a complex node as a pair, splitting it before ``reader`` if needed.

        Any other node is returned as it is.
        """
        constants = self._editor.constants
        if _is_complex(node) and node not in self._pairs:
            if node in constants:
                value = constants[node].resolve_conj()
                self._pairs[node] = Pair(*(constants.add(node.name, part) for part in (value.real, value.imag)))
            else:
                self._pairs[node] = self._trace(
                    reader, lambda z: arithmetic.split(torch.view_as_real(z.resolve_conj())), node
                )
        return self._pairs.get(node, node)

    def _finish(self, node: Node, result: Any) -> None:
        if _is_complex(node):
            self._pairs[node] = result
            self._replaced.add(node)
        else:
            for later in _up_to_a_logarithm(node):
                prefer_float(later)
            node.replace_all_uses_with(result)

    def _leave(self, node: Node) -> None:
        """Keep a node as it is, and join the pairs that it reads back into complex tensors."""
        if node.op != "output" and node.target is not operator.getitem:
            self._editor.decline(node, f"{op_name(node)} has no form for pairs")
        for source in self._replaced.intersection(node.all_input_nodes):
            node.replace_input_with(source, self._trace(node, arithmetic.to_complex, self._pairs[source]))


def _with_plain_lists(value: Any) -> Any:
    """Return ``value`` with ordinary lists in place of fx's immutable ones."""
    return (
        value if isinstance(value, Pair) or not isinstance(value, list | tuple) else list(map(_with_plain_lists, value))
    )


def _up_to_a_logarithm(node: Node, depth: int = 12) -> Iterator[Node]:
    """Yield the nodes from ``node`` to a logarithm, in which a mel spectrogram spans many orders of magnitude."""
    for user in node.users if depth else ():
        if _name(user) in ("log", "log10", "log2", "log1p"):
            yield user
        elif _name(user) in _BEFORE_LOGARITHM and (later := list(_up_to_a_logarithm(user, depth - 1))):
            yield from (user, *later)


def run(program: ExportedProgram, context: etx.Context, longest_matrix: int = _LONGEST_MATRIX) -> PassResult:
    if not any(_is_rewritten(node) for node in program.graph.nodes):
        return PassResult(program, False)
    rewrite = make_pass(lambda editor: _Rewriter(editor, longest_matrix).run(), functional=not context.will_train)
    return rewrite(program, context)
