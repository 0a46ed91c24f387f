"""Choose the named passes of an export, and put them in order."""

from __future__ import annotations

from collections.abc import Sequence

from etx.errors import UsageError
from etx.registry.catalog import PassEntry, find_pass
from etx.spec.records import STAGES


def select_passes(defaults: Sequence[str], added: Sequence[str], skipped: Sequence[str]) -> list[PassEntry]:
    for name in skipped:
        if name in added:
            raise UsageError(
                f"The pass {name} is both asked for and skipped.", "Drop one of the two.", code="pass-conflict"
            )
        if name not in defaults:
            find_pass(name)  # This raises for a misspelled name, which would silently skip nothing.
    return order([find_pass(name) for name in dict.fromkeys([*defaults, *added]) if name not in skipped])


def order(requested: Sequence[PassEntry]) -> list[PassEntry]:
    """Sort the passes by stage, then by ``before`` and ``after``, and otherwise keep the requested order."""

    def precedes(first: PassEntry, second: PassEntry) -> bool:
        return (
            STAGES.index(first.spec.stage) < STAGES.index(second.spec.stage)
            or second.name in first.spec.before
            or first.name in second.spec.after
        )

    waiting, ordered = list(requested), []
    while waiting:
        ready = next((entry for entry in waiting if not any(precedes(other, entry) for other in waiting)), None)
        if ready is None:
            walk = [waiting[0]]
            while (earlier := next(other for other in waiting if precedes(other, walk[0]))) not in walk:
                walk.insert(0, earlier)
            cycle = [earlier, *walk[: walk.index(earlier) + 1]]
            raise UsageError(
                f"The order of these passes is a cycle: {' before '.join(entry.name for entry in cycle)}.",
                "Skip one of them, or correct their stages and their before and after constraints.",
                code="pass-conflict",
            )
        waiting.remove(ready)
        ordered.append(ready)
    return ordered
