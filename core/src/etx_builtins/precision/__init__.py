"""Keeps in more precision what quantization would ruin.

Before calibration it finds the tensors that one scale would erase, and those whose range the samples do not show. After
verification it mends a program that has missed a default floor, and has it lowered again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node

    from etx.data.samples import Sample
    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder
    from etx.job.selection import Selection

ETX_API = 1


@etx.hookimpl
def export_scope(plan: Plan) -> None:
    if plan.request.fit_on != "cpu":
        from etx_builtins.precision import devices

        devices.check(plan.request.fit_on)


@etx.hookimpl(trylast=True)
def wrap_calibration(method: Method, plan: Plan, recorder: Recorder, samples: Selection) -> tuple[Method, GraphModule]:
    from etx_builtins.precision import calibration

    return calibration.calibrate_known_ranges(method, plan, samples, recorder)


@etx.hookimpl
def choose_float_nodes(module: GraphModule, first_samples: Callable[[], Sequence[Sample]], plan: Plan) -> set[Node]:
    from etx_builtins.precision import mixed_ranges, widening

    recipe = plan.recipe.quantization_recipe
    integer_outputs = bool(recipe and recipe.quantized_io)
    notes: list[str] = []
    chosen = mixed_ranges.in_float(module, samples=first_samples, integer_outputs=integer_outputs, note=notes.append)
    if wider := widening.widen(chosen, plan):  # The graph is annotated again, and may then need no float.
        plan.context.state[widening.WANTED] = {node.name for node in wider}
        return set()
    for note in notes:
        plan.context.note(note)
    return chosen


# It may lower twice, so it must be outside the other wrappers.
@etx.hookimpl(tryfirst=True)
def wrap_lowering(
    methods: list[Method], plan: Plan, recorder: Recorder, proceed: Callable[[], etx.ExportResult]
) -> etx.ExportResult:
    from etx_builtins.precision import mending, unknown_ranges

    with unknown_ranges.explaining([reason for method in methods for reason in method.unknown_ranges]):
        return mending.lower_and_mend(methods, proceed, plan, recorder)
