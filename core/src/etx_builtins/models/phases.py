"""Compare a phase of π as equal to one of -π. The sign of a rounding error decides between the two."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from etx.graph import programs
from etx.graph.nodes import JOINS, reached, short_name
from etx.job.method import Method
from etx.spec.extensions import OutputAligner

_PHASES = ("angle", "atan2", "arctan2")
_MOVES = {
    *JOINS,
    *("reshape", "view", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "mT", "movedim", "slice"),
    *("select", "narrow", "contiguous", "clone", "to", "pad", "flip", "index", "index_select", "detach", "alias"),
}


class PhaseAligner(OutputAligner):
    def __init__(self, outputs: Sequence[int]) -> None:
        self._outputs = outputs

    def align(
        self, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], is_exact: bool
    ) -> list[torch.Tensor]:
        near, result = 0.01 if is_exact else 0.3, list(actual)
        for index in self._outputs:
            wanted, got = expected[index], actual[index]
            is_at_the_cut = (wanted.abs() - math.pi).abs().maximum((got.abs() - math.pi).abs()) < near
            result[index] = torch.where(is_at_the_cut & (wanted * got < 0), got + 2 * math.pi * wanted.sign(), got)
        return result


def aligners_of(method: Method) -> list[OutputAligner]:
    """Return an aligner for the outputs that hold phases as they were computed."""
    phases = [node for node in method.first_graph.graph.nodes if short_name(node) in _PHASES]
    moved = reached(phases, lambda node: (user for user in node.users if short_name(user) in _MOVES))
    outputs = enumerate(programs.user_outputs(method.first_graph))
    found = [index for index, node in outputs if node in moved and node.meta["val"].is_floating_point()]
    return [PhaseAligner(found)] if found else []
