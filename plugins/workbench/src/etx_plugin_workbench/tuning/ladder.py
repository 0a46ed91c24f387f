"""For one recipe and its passes: the cheapest modules to make more precise, and the proof."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import etx
from etx_plugin_workbench import rows, sensitivity, workers
from etx_plugin_workbench.tuning import outlook, remedies
from etx_plugin_workbench.tuning.budget import Accuracy, Budget

# Of the modules that are made more precise.
Flags = Callable[[tuple[str, ...]], list[str]]
Simulation = Callable[[tuple[str, ...]], Accuracy]
Attempt = tuple[rows.Row, etx.ExportResult | None]

# The search aims this far above the floor, because the proof is on other samples.
MARGIN_DB, _WORTH_ANOTHER_DB = 0.25, 1.0
# A missed agreement or metric does not say how much noise must go.
_STEP_DB = 3.0
# Each further proof tells the search a little about the held-out samples, so there are few.
_MOST_PROOFS = 3
_MOST_PRUNED = 10
# The search checks its choice on all samples, so a rougher ranking than explain's will do.
_RANKING_WORK = 1.5e11


class Search(NamedTuple):
    """A candidate that loses to one of the ``rivals`` so far is not lowered, and its row is ``dropped``."""

    budget: Budget
    rivals: Callable[[], Sequence[outlook.Rival]]
    progress: etx.Progress


class Ladder:
    """One set of passes. It is calibrated and fitted once, for all candidates that are simulated and the plain one."""

    def __init__(self, search: Search, arguments: list[str]) -> None:
        self._budget, self._rivals, self._progress = search
        self._arguments, self._cost = arguments, "weights" if search.budget.goal == "size" else "products"
        self._is_over = False
        self.draft = self._drafted([])
        self.in_float: Simulation = functools.cache(lambda names: self.draft.accuracy(self._with_inner(names)))

    @functools.cached_property
    def modules(self) -> dict[str, dict[str, int]]:
        return self.draft.modules if self._budget.limits_error else {}

    @functools.cached_property
    def plain(self) -> Attempt:
        return self._prove((), [])

    @functools.cached_property
    def _ranking(self) -> list[dict[str, Any]]:
        return sensitivity.ranking(self.draft, self._progress, _RANKING_WORK)

    def _drafted(self, more: Sequence[str]) -> etx.Draft:
        arguments = [*self._arguments, *more, *self._budget.measuring_flags()]
        return etx.Draft(arguments, hold_out=self._budget.limits_error, progress=self._progress)

    def _variant(self, more: Sequence[str]) -> etx.Draft:
        return self.draft.variant([*self._arguments, *more, *self._budget.measuring_flags()], progress=self._progress)

    def attempts(self) -> Iterator[Attempt]:
        if not self.modules:
            yield self.plain
            return
        for name in remedies.promoting_options(self._arguments):

            def option(names: tuple[str, ...], key: str = name) -> list[str]:
                return ["-O", f"{key}={','.join(names)}"] if names else []

            @functools.cache
            def simulated(names: tuple[str, ...], option: Flags = option) -> Accuracy:
                return self._variant(option(names)).accuracy() if names else self.in_float(())

            if self.meets(simulated(()), 0) or self.meets(simulated(("*",)), 0):
                yield from self._promoting(option, simulated)
                if self._is_over:
                    return
        yield from self._promoting(functools.partial(remedies.each, "--keep-float"), self.in_float)

    def wants_accuracy(self, row: rows.Row, result: etx.ExportResult | None) -> bool:
        return bool(self._budget.misses(row | {"bytes": 0})) if result else row.get("code") == "quantization-loss"

    def is_changed_by(self, name: str) -> bool:
        """Asked without the recipe's own fitting, which is then not done again for a pass that declines."""
        if not (own := remedies.default_passes(self._arguments)):
            return True
        try:
            return name in self._variant(["--pass", name, *remedies.each("--skip-pass", own)]).changed_by
        except etx.EtxError:
            return False

    def _promoting(self, flags_for: Flags, accuracy_of: Simulation) -> Iterator[Attempt]:
        """Lowered candidates. Each one's measured accuracy moves the target for the next, up or down."""
        aim, floor, fewest, tried = MARGIN_DB, -math.inf, 0, list[tuple[str, ...]]()
        while len(tried) < _MOST_PROOFS and (promoted := self._cheapest(accuracy_of, aim, floor, fewest)) not in tried:
            tried.append(promoted)
            row, result = self._prove(promoted, flags_for(promoted)) if promoted else self.plain
            self._is_over |= row["status"] == "dropped" or bool(result and not self._budget.misses(row))
            yield row, result
            if row["status"] == "dropped":
                return
            simulated = self._budget.decibels(accuracy_of(promoted)) or 0
            if not self.wants_accuracy(row, result):
                if not (result and promoted and self._budget.limits_noise) or len(tried) > 1:
                    return
                # A backend may do better than PyTorch's simulation.
                if -self._budget.shortfall(row) < _WORTH_ANOTHER_DB:
                    return
                if not (gain := self._lowered(result) - simulated) > _WORTH_ANOTHER_DB:
                    return
                aim = MARGIN_DB - gain
            elif len(tried) > 1 and not fewest:  # The cheaper one fell short, so the next lies between the two.
                aim, fewest = (aim + MARGIN_DB) / 2, len(promoted) + 1
            else:
                shortfall = self._budget.shortfall(row) if result else 0
                floor = simulated + (shortfall + MARGIN_DB if shortfall > 0 else _STEP_DB * len(tried))
                fewest = len(promoted) + 1

    def _lowered(self, result: etx.ExportResult) -> float:
        try:
            return self._budget.decibels(self.draft.accuracy_of(result)) or -math.inf
        except etx.EtxError:  # Some programs run only within their export.
            return -math.inf

    def _with_inner(self, names: Sequence[str]) -> set[str]:
        return {other for other in self.modules for name in names if f"{other}.".startswith(f"{name}.")}

    def _cost_of(self, in_float: Sequence[str]) -> outlook.Cost:
        return outlook.cost_of(self.draft, [self.modules[name] for name in self._with_inner(in_float)])

    def _share(self, names: Sequence[str], cost: str) -> float:
        total = sum(counts[cost] for counts in self.modules.values())
        return sum(self.modules[name][cost] for name in self._with_inner(names)) / (total or 1)

    def meets(self, accuracy: Accuracy, aim: float, floor: float = -math.inf) -> bool:
        """The budget with ``aim`` decibels to spare, and a ``floor`` in what the search steers by."""
        sqnr, divergence = accuracy["sqnr_db"], accuracy.get("kl_divergence", 0) * 10 ** (aim / 10)
        if (self._budget.decibels(accuracy) or math.inf) < floor:
            return False
        return not self._budget.misses({**accuracy, "sqnr_db": sqnr and sqnr - aim, "kl_divergence": divergence})

    def _cheapest(self, accuracy_of: Simulation, aim: float, floor: float, fewest: int) -> tuple[str, ...]:
        """The shortest run of the best buys that meets the floor, less those that it then can do without."""

        def is_enough(names: Sequence[str]) -> bool:
            self._progress(f"Simulating, with {len(names)} of {len(self.modules)} modules more precise")
            return self.meets(accuracy_of(tuple(names)), aim, floor)

        if not fewest and is_enough(()):
            return ()
        noise = {item["name"]: sensitivity.noise(item) for item in self._ranking}
        # Even a module with no weights costs something, in conversions.
        order = sorted(noise, key=lambda name: -noise[name] / (self._share([name], self._cost) + 0.1 / len(noise)))
        counts = range(min(max(fewest, 1), len(order) - 1), len(order))
        # The noises add up to about the whole, which says where to start looking.
        allowed = sum(noise.values()) * 10 ** (-max(self._budget.shortfall(accuracy_of(())) + aim, 0) / 10)
        guess = next((n for n in counts if sum(noise[name] for name in order[n:]) <= allowed), counts[-1])
        chosen = order[: first_that(lambda count: is_enough(order[:count]), counts, guess)]
        for name in sorted(chosen[:-1], key=noise.__getitem__)[:_MOST_PRUNED]:
            rest = [other for other in chosen if other != name]
            if len(rest) < fewest or not is_enough(rest):
                break  # The others have more noise.
            chosen = rest
        return tuple(name for name in chosen if name not in self._with_inner([o for o in chosen if o != name]))

    def _prove(self, promoted: tuple[str, ...], more: list[str]) -> Attempt:
        in_float = promoted if "--keep-float" in more else ()
        facts: dict[str, Any] = {
            "promoted": promoted,
            "float_share": round(self._share(in_float, "products"), 4),
            "modules": self._ranking if promoted else [],
            "arguments": [*self._arguments, *more],
        }
        if self._budget.limits_error:
            facts["cost"] = self._cost_of(in_float)
            # The last resort leaves one module quantized, whether or not that meets the floor.
            is_last = len(self._with_inner(in_float)) >= max(len(self.modules) - 1, 1)
            is_short = is_last and self._budget.shortfall(self.in_float(in_float)) > outlook.BACKEND_GAIN_DB
            needed = self._cost_of(list(self.modules)) if is_short else facts["cost"]
            if reason := outlook.why_it_loses(needed, self._rivals(), self._budget):
                return facts | {"status": "dropped", "reason": reason, "cost": needed}, None
        try:
            # The passes may fit otherwise around a module in float, and the printed command must give these bytes.
            result = (self._drafted(more) if more else self.draft).export()
        except etx.EtxError as error:
            return workers.failure(error) | facts, None
        return rows.of_manifest(result.manifest) | facts, result


def first_that(holds: Callable[[int], bool], counts: range, guess: int) -> int:
    """The first count from which it holds, or else the last. It asks least if that is near ``guess``."""
    low, high, step = counts.start, counts[-1], 1
    guess = min(guess, high - 1)
    while low <= guess < high:
        if holds(guess):
            high, guess = guess, guess - step
        else:
            low, guess = guess + 1, guess + step
        step *= 2
    return low + bisect.bisect_left(range(low, high), True, key=holds)
