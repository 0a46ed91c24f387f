"""For one recipe: the cheapest way to meet a budget, and the proof."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import etx
from etx_plugin_workbench import rows
from etx_plugin_workbench.tuning import outlook, remedies
from etx_plugin_workbench.tuning.budget import Accuracy
from etx_plugin_workbench.tuning.ladder import MARGIN_DB, Attempt, Ladder, Search

_WORTH_A_PASS_DB = 0.1


def best_of(search: Search, arguments: list[str], path: Path, unfitted: Accuracy | None) -> rows.Row:
    """The program is saved at ``path``. If none meets the budget, it is the nearest. ``unfitted`` is from a survey."""
    best: rows.Row = {}
    nearest = math.inf
    for row, result in _attempts(search, [*arguments, *search.budget.floor_flags()], unfitted):
        distance = sum(search.budget.misses(row).values()) if result else math.inf
        # An attempt after one that met the budget is a cheaper one.
        is_better = not distance or distance < nearest or (nearest and row["status"] == "dropped")
        if not best or is_better or (math.isinf(nearest) and not rows.has_program(best)):
            best, nearest = row, distance
            if result:
                result.save(path)
    return best


def _attempts(search: Search, arguments: list[str], unfitted: Accuracy | None) -> Iterator[Attempt]:
    """The recipe as it is; then with more passes; then with modules made more precise; last, with modules in float."""
    budget, missing = search.budget, remedies.missing_passes(arguments) if search.budget.limits_error else []
    own, better = Ladder(search, arguments), None
    hope = outlook.FITTING_GAIN_DB if remedies.default_passes(arguments) else 0
    if missing and unfitted and budget.shortfall(unfitted) > hope:  # So it is not fitted twice.
        if useful := list(filter(own.is_changed_by, missing)):
            rough = functools.partial(outlook.rough_accuracy, budget=budget)
            better = _with_passes(search, arguments, useful, unfitted, rough)
    else:
        if not own.modules or own.meets(own.in_float(()), MARGIN_DB):
            yield own.plain
            if not own.modules or not own.wants_accuracy(*own.plain):
                return
        if useful := list(filter(own.is_changed_by, missing)):
            better = _with_passes(search, arguments, useful, own.in_float(()), etx.Draft.accuracy)
    has_worked = False
    for row, result in better.attempts() if better else ():
        has_worked |= row.get("code") in (None, "quantization-loss")
        yield row, result
    if not has_worked:  # The backend may fail on what the added passes made.
        yield from own.attempts()


def _with_passes(
    search: Search, arguments: list[str], names: list[str], before: Accuracy, measure: Callable[[etx.Draft], Accuracy]
) -> Ladder | None:
    """None unless the recipe is better with them."""
    ladder = Ladder(search, [*arguments, *remedies.each("--pass", names)])
    try:
        after = measure(ladder.draft)
    except etx.EtxError:  # The recipe's makers did not promise that they work with it.
        return None
    gain = (search.budget.decibels(after) or 0) - (search.budget.decibels(before) or 0)
    is_better = gain > _WORTH_A_PASS_DB or (ladder.meets(after, MARGIN_DB) and not ladder.meets(before, MARGIN_DB))
    return ladder if is_better else None
