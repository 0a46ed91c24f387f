"""Check that a program which takes guessed tokens gives each the logits that it gives that token alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from etx.data.sequences import BoundCall, CallSequence
from etx.errors import VerificationError
from etx.job.method import Method, StageGraph
from etx.program.signature import Axis
from etx.runtime.child import Player
from etx.verification import blame
from etx_builtins.generation.divergence import Differences
from etx_builtins.generation.faults import is_within

_PASS = "common/guesses"
# That is more than the program gives rows for.
_TOKENS = 11


def takes_guesses(method: Method) -> bool:
    return any(report.name == _PASS and report.status == "changed" for report in method.pass_reports)


def find_fault(
    methods: Sequence[Method], player: Player, sample: CallSequence, usual: Differences
) -> VerificationError | None:
    """Feed the sample's first tokens one by one and then in one call, and return an error if the two differ.

    ``usual`` is the program's loss on the samples, which rounding in another order may cause again.
    """
    (method,) = methods
    axis = method.signature.inputs[0].shape[-1]
    given = [item for call in sample.calls if isinstance(item := call.inputs[0], torch.Tensor)]
    tokens = torch.cat(given, 1)[:, : min(_TOKENS, axis.sizes[-1] if isinstance(axis, Axis) else 1)]

    def call(start: int, end: int, position: int) -> BoundCall:
        return BoundCall(
            f"token {start} of {sample.label}", method.name, [tokens[:, start:end], torch.tensor([position])]
        )

    if (count := tokens.shape[1]) < 3 or not (isinstance(axis, Axis) and 1 in axis.sizes):
        return None
    steps = [call(number, number + 1, number) for number in range(count)]
    *alone, (rows,) = player(CallSequence("guessed tokens", [*steps, call(1, count, -2)]))
    together = [[row[None]] for row in rows]
    if len(rows) < 2 or not is_within(Differences.between(methods, steps, alone[-len(rows) :], together), usual):
        return blame.stage_error(StageGraph(f"the pass {_PASS}", method.program, _PASS))
    return None
