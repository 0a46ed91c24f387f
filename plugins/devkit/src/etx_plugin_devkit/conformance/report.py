"""Hold the result of a conformance run, and print it as a support matrix."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

STATUSES = ("delegated", "fell back", "refused", "unverified", "wrong", "crashed")
FAULTS = ("wrong", "crashed")


@dataclass(frozen=True)
class Clause:
    """A clause is one rule of the contract, with whether the plugin keeps it."""

    name: str
    ok: bool
    detail: str = ""


@dataclass(frozen=True)
class Outcome:
    case: str
    recipe: str
    status: str
    detail: str = ""
    sqnr_db: float | None = None


@dataclass
class Report:
    """A report holds the result of a run. In a test, write ``assert report.passed, report``.

    ``notes`` name the faults of other plugins that the run met. They do not count against this one.
    """

    plugin: str
    contract: list[Clause] = field(default_factory=list)
    cases: list[Outcome] = field(default_factory=list)
    unavailable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(clause.ok for clause in self.contract) and not any(case.status in FAULTS for case in self.cases)

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed} | dataclasses.asdict(self)

    def to_text(self, markdown: bool = False) -> str:
        clauses = [[clause.name, "ok" if clause.ok else "BROKEN"] for clause in self.contract]
        recipes = list(dict.fromkeys(case.recipe for case in self.cases))
        statuses = {(case.case, case.recipe): case.status for case in self.cases}
        matrix = [
            [name, *(statuses.get((name, recipe), "-") for recipe in recipes)]
            for name in dict.fromkeys(case.case for case in self.cases)
        ]
        parts = [
            table(["Contract", "Result"], clauses, markdown),
            table(["Case", *(recipe.partition("/")[2] for recipe in recipes)], matrix, markdown),
            f"Not available here: {', '.join(self.unavailable)}." if self.unavailable else "",
            repr(self),
        ]
        return "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        counts = collections.Counter(case.status for case in self.cases)
        totals = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status]) or "no cases"
        faults = [f"- {clause.name}: {clause.detail}" for clause in self.contract if not clause.ok]
        faults += [f"- {c.case} on {c.recipe}, {c.status}: {c.detail}" for c in self.cases if c.status in FAULTS]
        verdict = f"{self.plugin} {'conforms' if self.passed else 'does not conform'}: {totals}."
        return "\n".join([verdict, *faults, *(f"Note: {note}" for note in self.notes)])


def table(head: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool) -> str:
    if not rows:
        return ""
    if markdown:
        return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows))
