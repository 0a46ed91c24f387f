"""Which recipes are searched, and when. Searches run side by side, and then what they found is timed alone."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import etx
from etx_plugin_workbench import display, rows, workers
from etx_plugin_workbench.tuning import remedies
from etx_plugin_workbench.tuning.budget import Budget
from etx_plugin_workbench.tuning.outlook import Cost, Outlook, Rival, why_it_loses

# Of a time limit, this share is for searching, and the rest for timing what was found.
_SEARCH_SHARE = 0.85
# Of the time that is left.
_SURVEY_SHARE = 0.3
# A program that takes this many times as long as the best has lost by more than chance.
_OUTRUN = 1.1
_TOO_LATE = "The time limit came first.", "Raise it."


class Trials:
    """Each trial has a name and the arguments of an export. Only those of one backend are judged against each other."""

    def __init__(self, folder: Path, budget: Budget, pool: workers.Pool, seconds: float) -> None:
        self._folder, self._budget, self._pool = folder, budget, pool
        self._deadline = time.monotonic() + seconds * _SEARCH_SHARE
        self._exports: dict[str, list[str]] = {}
        self._outlooks: dict[str, Outlook] = {}
        self._rows: dict[str, rows.Row] = {}
        # What each would cost: at best, or as its own search has found.
        self._costs: dict[str, Cost] = {}

    @property
    def table(self) -> list[rows.Row]:
        return [self._rows[name] for name in self._exports]

    def path_of(self, row: rows.Row) -> Path:
        return self._path(next(name for name, other in self._rows.items() if other is row))

    def dropped_for_size(self) -> list[rows.Row]:
        """Those that are accurate enough, and that an option may make smaller."""
        whole = [name for name, cost in self._costs.items() if cost["quantized"] == cost["quantizable"]]
        return [self._rows[name] for name in whole if self._rows[name]["status"] == "dropped"]

    def run(self, exports: Mapping[str, list[str]]) -> None:
        """First those that can beat the likely winner. A recipe stays dropped only if it loses to a real program."""
        self._exports |= exports
        self._survey([name for name in exports if len(self._of_backend(name)) > 1])

        def rivals_of(name: str) -> list[Rival]:
            return [*self._proven(name), *self._likely_winner(name)]

        searched = [name for name in exports if not self._loses(name, rivals_of(name))]
        self._search(searched, rivals_of)
        while waiting := [name for name in self._exports if self._is_waiting(name)]:
            new = [name for name in waiting if name not in searched]
            self._search(new or waiting, self._proven if new else lambda name: [])
            searched += new

    def _path(self, name: str) -> Path:
        return self._folder / f"{list(self._exports).index(name)}.pte"

    def _of_backend(self, name: str) -> list[str]:
        return [other for other in self._exports if backend(self._exports[other]) == backend(self._exports[name])]

    def _task(self, kind: str, name: str, **more: Any) -> workers.Task:
        return workers.Task(
            kind, {"arguments": self._exports[name], "budget": dataclasses.asdict(self._budget), **more}
        )

    def _survey(self, names: Sequence[str]) -> None:
        if not (self._budget.limits_noise or self._budget.limits_size):
            return
        end = time.monotonic() + (self._deadline - time.monotonic()) * _SURVEY_SHARE
        tasks = [self._task("survey", name) for name in names]
        for index, outcome in self._pool.run(tasks, "Surveying the recipes", lambda: time.monotonic() >= end):
            if "at_best" in outcome:  # A failure is for the search to report.
                self._outlooks[names[index]] = cast(Outlook, outcome)
                self._costs[names[index]] = outcome["at_best"]

    def _promise(self, name: str) -> tuple[float, ...]:
        """The lowest is searched first. A float recipe is quickly done, and a time limit then leaves something."""
        if name not in self._outlooks:
            return 2, 0
        likely = self._outlooks[name]["likely"]
        return bool(likely["quantizable"]), likely["weight_bytes"] if self._budget.goal == "size" else -likely[
            "quantized"
        ]

    def _likely_winner(self, name: str) -> list[Rival]:
        """Another of its backend, whose search has not ended."""
        most = self._budget.max_size or float("inf")
        costs = {other: self._outlooks[other]["likely"] for other in self._of_backend(name) if other in self._outlooks}
        fitting = [other for other, cost in costs.items() if cost["weight_bytes"] <= most and other not in self._rows]
        best = [other for other in sorted(fitting, key=lambda other: self._promise(other)[1])[:1] if other != name]
        return [Rival(name=item, bytes=costs[item]["weight_bytes"], cost=costs[item], is_outrun=False) for item in best]

    def _proven(self, name: str) -> list[Rival]:
        """The programs of its backend that meet the budget, the best first."""
        found = {other: self._rows[other] for other in self._of_backend(name) if self._meets(other)}
        quickest = min((row["latency_ms"] for row in found.values() if row["latency_ms"]), default=0)
        return [
            Rival(
                name=row["name"],
                bytes=row["bytes"],
                cost=self._costs[other],
                is_outrun=(row["latency_ms"] or 0) > quickest * _OUTRUN,
            )
            for row in self._budget.ranked(list(found.values()))
            for other in found
            if found[other] is row and other in self._costs
        ]

    def _meets(self, name: str) -> bool:
        return name in self._rows and self._rows[name]["status"] in ("passed", "unverified")

    def _loses(self, name: str, rivals: Sequence[Rival]) -> str | None:
        return why_it_loses(self._costs[name], rivals, self._budget) if name in self._costs else None

    def _is_waiting(self, name: str) -> bool:
        """Whether it is yet to be searched. If it loses to a program, its row says so."""
        if name in self._rows and self._rows[name]["status"] != "dropped":
            return False
        if not (reason := self._loses(name, self._proven(name))):
            return True
        earlier = self._rows.get(name) or rows.named(self._exports[name][2], {"name": name, "status": "dropped"})
        self._rows[name] = earlier | {"reason": reason}
        return False

    def _search(self, names: Sequence[str], rivals_of: Callable[[str], list[Rival]]) -> None:
        names = sorted(names, key=self._promise)
        boards = {name: self._path(name).with_suffix(".rivals") for name in names}

        def publish() -> None:
            for name, board in boards.items():
                board.with_suffix(".new").write_text(json.dumps(rivals_of(name)))
                board.with_suffix(".new").replace(board)

        publish()
        tasks = [
            self._task(
                "tune",
                name,
                path=str(self._path(name)),
                unfitted=self._outlooks[name]["unfitted"] if name in self._outlooks else None,
                rivals=str(boards[name]),
            )
            for name in names
        ]
        late = set(names)
        for index, outcome in self._pool.run(tasks, "Searching", lambda: time.monotonic() >= self._deadline):
            self._record(names[index], outcome)
            late.remove(names[index])
            publish()
            display.say(f"Searched {names[index]}")
        for name in late:
            self._record(name, workers.failure(etx.VerificationError(*_TOO_LATE, code="timeout")))
        if self._budget.goal == "speed":
            rows.add_latencies((self._rows[name], self._path(name)) for name in filter(self._meets, names))

    def _record(self, name: str, outcome: workers.Outcome) -> None:
        if cost := outcome.pop("cost", None):
            self._costs[name] = cost
        added = outcome.get("arguments", [])[len(self._exports[name]) :]
        passes = remedies.values_of(added, "--pass")
        label = f"{name} with {' and '.join(passes)}" if passes else name
        if count := len(outcome.get("promoted", ())):
            label += f", {count} module{'s' * (count > 1)} {'in float' if '--keep-float' in added else 'promoted'}"
        row = rows.named(self._exports[name][2], outcome) | {"name": label}
        if rows.has_program(row) and (misses := self._budget.misses(row)):
            row |= {"status": "missed", "reason": ", ".join(misses)}
        self._rows[name] = row


def backend(arguments: Sequence[str]) -> str:
    return arguments[2].partition("/")[0]
