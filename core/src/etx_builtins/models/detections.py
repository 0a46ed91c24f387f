"""Find which outputs of a method are a detector's boxes, and which other outputs belong to them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import control_flow, programs
from etx.graph.nodes import reached, same_shape, shape, short_name
from etx.job.method import Method
from etx.spec.metrics import Boxes

_SELECTING_OPERATORS = ("topk", "sort", "argsort", "nonzero", "masked_select")
# The four coordinates in a row may be followed by a score, and then by a class.
_WIDTHS = (4, 5, 6)


@dataclass(frozen=True)
class Detections:
    """The indices of the outputs that together describe one list of boxes.

    Each of the ``members`` has a row for each box, after a batch dimension if the boxes have one. ``is_chosen`` says
    that the boxes are selected or sorted by value, so that their order can vary.
    """

    boxes: int
    members: tuple[int, ...]
    scores: int | None
    labels: int | None
    is_chosen: bool

    def read(self, outputs: Sequence[torch.Tensor]) -> Boxes:
        """Return the boxes of all images in the batch, one image after another."""
        rows = outputs[self.boxes].flatten(0, -2).double().numpy()

        def column(output: int | None, place: int, otherwise: float) -> np.ndarray:
            if output is not None:
                return outputs[output].flatten().double().numpy()
            return rows[:, place] if rows.shape[1] > place else np.full(len(rows), otherwise)

        labels = np.nan_to_num(column(self.labels, 5, 0)).round().astype(np.int64)
        return Boxes(rows[:, :4], labels, column(self.scores, 4, np.nan), np.zeros(len(rows), bool))


def detections_of(method: Method) -> list[Detections]:
    """Return the method's lists of boxes. An output holds boxes if its name says so, or if it comes from NMS."""
    program = method.first_graph
    nodes, names = programs.user_outputs(program), [spec.name for spec in method.signature.outputs]
    candidates = [index for index, node in enumerate(nodes) if len(shape(node)) in (2, 3) and _holds_boxes(node)]
    suppressions = {node for node, flow in control_flow.find_flows(program) if flow.site.is_exact} if candidates else ()
    found: list[Detections] = []
    for index in candidates:
        sources, rows = reached([nodes[index]], lambda node: node.all_input_nodes), shape(nodes[index])[:-1]
        is_named = re.search("box", names[index], re.IGNORECASE) and shape(nodes[index])[-1] == 4
        if (is_named or not sources.isdisjoint(suppressions)) and all(index not in other.members for other in found):
            prefix = names[index].rpartition(".")[0]
            members = [
                number
                for number, node in enumerate(nodes)
                if names[number].rpartition(".")[0] == prefix and _has_rows(node, rows)
            ]
            columns = [number for number in members if len(shape(nodes[number])) == len(rows)]
            floats = [number for number in columns if nodes[number].meta["val"].is_floating_point()]
            scores = _first_matching(floats, names, "score|conf|prob")
            labels = _first_matching(
                [n for n in columns if n not in floats or re.search("label|class", names[n])], names, "label"
            )
            is_chosen = torch_compat.depends_on_values(nodes[index].meta["val"]) or any(
                node in suppressions or short_name(node) in _SELECTING_OPERATORS for node in sources
            )
            found.append(Detections(index, tuple(members), None if scores == labels else scores, labels, is_chosen))
    return found


def _holds_boxes(node: Node) -> bool:
    return node.meta["val"].is_floating_point() and isinstance(width := shape(node)[-1], int) and width in _WIDTHS


def _has_rows(node: Node, rows: Sequence[Any]) -> bool:
    """Tell whether the node's shape starts with ``rows``.

    Any two data-dependent counts are taken as equal, since tracing may not know that they are.
    """
    own = shape(node)[: len(rows)]
    is_counted = len(own) == len(rows) and all(torch_compat.depends_on_values(sizes[-1]) for sizes in (own, rows))
    return is_counted or same_shape(own, rows)


def _first_matching(numbers: Sequence[int], names: Sequence[str], pattern: str) -> int | None:
    """Return the first of the output ``numbers`` whose name matches ``pattern``, or else the first of them."""
    return min(numbers, key=lambda number: not re.search(pattern, names[number], re.IGNORECASE), default=None)
