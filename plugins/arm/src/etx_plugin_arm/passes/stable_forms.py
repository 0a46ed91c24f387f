"""Write operators in forms that stay finite. ExecuTorch 1.5 would take the logarithm of a softmax that is 0."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Match, Rule, make_pass, shape

aten = torch.ops.aten


def _log_softmax(match: Match) -> Node:
    add, x, axes = match.add, match["self"], [match["dim"] % len(shape(match.node))]
    x = add(aten.sub.Tensor, x, add(aten.amax.default, x, axes, True))
    return add(
        aten.sub.Tensor, x, add(aten.log.default, add(aten.sum.dim_IntList, add(aten.exp.default, x), axes, True))
    )


def _keeps_its_type(match: Match) -> bool:
    return bool(shape(match.node)) and match.node.meta["val"].dtype == match["self"].meta["val"].dtype


_RULES = make_pass(
    Rule([aten.log_softmax.int, aten.special_log_softmax.default], _log_softmax, where=_keeps_its_type),
    functional=False,
)


def use_stable_forms(method: str, program: ExportedProgram) -> ExportedProgram:
    return _RULES(program, etx.Context()).program
