"""Compare the outputs that are eigenvectors up to their sign, since ``v`` and ``-v`` are equally right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

import etx
from etx.graph import arguments, get_mark, op_name, shape
from etx_plugin_eigen.jacobi import EIGENVECTORS


class SignAligner(etx.OutputAligner):
    """Flips each vector along ``axis`` of one output, if it points away from the model's."""

    def __init__(self, output: int, axis: int) -> None:
        self._output, self._axis = output, axis

    def align(self, expected: Sequence[Tensor], actual: Sequence[Tensor], is_exact: bool) -> list[Tensor]:
        aligned, vectors = list(actual), actual[self._output]
        products = (expected[self._output] * vectors).sum(self._axis, keepdim=True)
        aligned[self._output] = torch.where(products < 0, -vectors, vectors)
        return aligned


def aligners_for(program: ExportedProgram) -> list[etx.OutputAligner]:
    """Find the outputs that are a matrix of eigenvectors, or one column of it. Any other is compared as it is."""
    results = {node.name: node for node in program.graph.output_node().all_input_nodes}
    aligners: list[etx.OutputAligner] = []
    for number, name in enumerate(program.graph_signature.user_outputs):
        node = results[str(name)]
        if _is_eigenvectors(node):
            aligners.append(SignAligner(number, axis=-2))
        elif op_name(node) == "aten.select.int" and _is_eigenvectors(matrix := node.all_input_nodes[0]):
            if arguments(node)["dim"] in (-1, len(shape(matrix)) - 1):
                aligners.append(SignAligner(number, axis=-1))
    return aligners


def _is_eigenvectors(node: Any) -> bool:
    return bool(get_mark(node, EIGENVECTORS))
