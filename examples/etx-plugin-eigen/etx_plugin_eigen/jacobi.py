"""Replace ``torch.linalg.eigh`` by a fixed number of Jacobi rotations, which need only operators that have kernels."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

import etx
from etx.graph import arguments, mark, prefer_float, shape

# Each rotation adds some twenty operators, and a matrix of size n needs n(n - 1) / 2 of them in each sweep.
LARGEST_SIZE = 4
# The error is squared by each sweep. At these sizes it is under float32's rounding after four.
_SWEEPS = 5
# A node with this mark is a matrix of eigenvectors.
EIGENVECTORS = "eigen/vectors"


def rewrite(call: Any) -> tuple[Node, Node]:
    """Return the nodes for the eigenvalues and the eigenvectors of ``call.node``."""
    given = arguments(call.node)
    size = shape(given["self"])[-1]
    if not isinstance(size, int) or size > LARGEST_SIZE or given["self"].meta["val"].dtype != torch.float32:
        raise etx.ExportError(
            f"The plugin eigen takes float32 matrices of a fixed size up to {LARGEST_SIZE}.",
            "Decompose this one outside the model, and pass in the result.",
            code="eigen/unsupported-matrix",
        )
    before = set(call.node.graph.nodes)
    values, vectors = call.trace(eigh, given["self"], given["UPLO"])
    for node in set(call.node.graph.nodes) - before:
        prefer_float(node)  # Rounding to integers would add up from rotation to rotation.
    mark(vectors, EIGENVECTORS)
    return values, vectors


def eigh(matrix: Tensor, triangle: str) -> tuple[Tensor, Tensor]:
    """Compute what ``torch.linalg.eigh`` does, up to the signs of the eigenvectors."""
    size = matrix.shape[-1]
    rows, columns = torch.arange(size)[:, None], torch.arange(size)
    is_read = rows >= columns if triangle == "L" else rows <= columns
    matrix = torch.where(is_read, matrix, matrix.transpose(-1, -2))
    identity = (rows == columns).float()
    vectors = identity.expand_as(matrix)

    def only(row: int, column: int) -> Tensor:
        return ((rows == row) & (columns == column)).float()

    for _, (p, q) in itertools.product(range(_SWEEPS), itertools.combinations(range(size), 2)):
        # This angle clears the element (p, q), and also leaves the smaller of the two diagonal elements first.
        angle = torch.atan2(2 * matrix[..., p, q], matrix[..., q, q] - matrix[..., p, p])[..., None, None] / 2
        rotation = identity + (angle.cos() - 1) * (only(p, p) + only(q, q)) + angle.sin() * (only(p, q) - only(q, p))
        matrix, vectors = rotation.transpose(-1, -2) @ matrix @ rotation, vectors @ rotation
    return (matrix * identity).sum(-1), vectors
