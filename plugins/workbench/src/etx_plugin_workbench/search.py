"""For one recipe: the cheapest modules to make more precise so that a budget is met, and the proof."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import etx
from etx_plugin_workbench import flags, rows, sensitivity, workers

Accuracy = Mapping[str, Any]
# Of the modules that are made more precise.
Flags = Callable[[tuple[str, ...]], list[str]]
Simulation = Callable[[tuple[str, ...]], Accuracy]

# The search aims this far above the floor, because the proof is on other samples.
_MARGIN_DB, _WORTH_ANOTHER_DB = 0.25, 1.0
# Each further proof tells the search a little about the held-out samples, so there are few.
_MOST_PROOFS = 3
_MOST_PRUNED = 10
# Past these, verification would otherwise refuse what the user accepts.
_USUAL_FLOOR_DB, _USUAL_MAX_KL = 10, 1.0


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_size: int | None = None
    goal: str = "speed"
    max_kl: float | None = None

    @property
    def limits_error(self) -> bool:
        return (self.min_sqnr, self.min_agreement, self.max_kl) != (None, None, None)

    def decibels(self, accuracy: Accuracy) -> float | None:
        """What a search steers by. KL divergence grows as the power of the noise does."""
        if self.max_kl is None or accuracy.get("kl_divergence") is None:
            return accuracy.get("sqnr_db")
        return -10 * math.log10(max(accuracy["kl_divergence"], 1e-20))

    def misses(self, row: Mapping[str, Any]) -> dict[str, float]:
        """What is missed, each with how far: in decibels, so that they can be added up."""
        found = {}
        sqnr, agreement = row.get("sqnr_db"), row.get("top1_agreement")
        if row.get("status") == "unverified" and self.limits_error:
            return {"its accuracy cannot be measured on this machine": math.inf}
        if self.min_sqnr is not None and (sqnr is None or sqnr < self.min_sqnr):
            found[f"SQNR under {self.min_sqnr:g} dB"] = self.min_sqnr - (sqnr or 0)
        if self.min_agreement is not None and (agreement is None or agreement < self.min_agreement):
            found[f"agreement under {self.min_agreement:.1%}"] = 100 * (self.min_agreement - (agreement or 0))
        if self.max_kl is not None and row["kl_divergence"] > self.max_kl:
            found[f"KL divergence over {self.max_kl:g}"] = 10 * math.log10(row["kl_divergence"] / self.max_kl)
        if self.max_size is not None and row.get("bytes", 0) > self.max_size:
            found[f"larger than {self.max_size:,} bytes"] = 20 * math.log10(row["bytes"] / self.max_size)
        return found

    def floor_flags(self) -> list[str]:
        is_low = self.min_sqnr is not None and self.min_sqnr < _USUAL_FLOOR_DB
        is_high = self.max_kl is not None and self.max_kl > _USUAL_MAX_KL
        return [f"--min-sqnr={self.min_sqnr}"] * is_low + [f"--max-kl={self.max_kl}"] * is_high


def best_of(arguments: list[str], path: Path, budget: Budget) -> rows.Row:
    """The program is saved at ``path``. If none meets the budget, it is the nearest."""
    ladder = _Ladder([*arguments, *budget.floor_flags()], budget)
    best: rows.Row = {}
    nearest = math.inf
    for flags_for, accuracy_of in ladder.means():
        for row, result in ladder.attempts(flags_for, accuracy_of):
            distance = sum(budget.misses(row).values()) if result else math.inf
            # An attempt after one that met the budget is a cheaper one.
            if not best or not distance or distance < nearest:
                best, nearest = row, distance
                if result:
                    result.save(path)
        if not nearest:
            break
    return best


class _Ladder:
    def __init__(self, arguments: list[str], budget: Budget) -> None:
        self._arguments, self._budget = arguments, budget
        self._cost = "weights" if budget.goal == "size" else "products"
        self._draft = self._drafted([])
        self._holds_out = budget.limits_error
        self.modules = self._draft.modules if budget.limits_error else {}

    def _drafted(self, more: Sequence[str], hold_out: bool = True) -> etx.Draft:
        # A floor of nothing has agreement measured even where the output is not named as logits.
        measured = ["--min-agreement=0"] * (self._budget.min_agreement is not None)
        if self._budget.max_kl is not None:  # A model that does not generate is then refused.
            measured.append(f"--max-kl={max(self._budget.max_kl, _USUAL_MAX_KL)}")
        return etx.Draft([*self._arguments, *more, *measured], hold_out=hold_out)

    @functools.cached_property
    def _ranking(self) -> list[dict[str, Any]]:
        return sensitivity.ranking(self._draft) if self.modules else []

    def means(self) -> Iterator[tuple[Flags, Simulation]]:
        """Each way to make modules precise: their flags, and the simulated accuracy. Float comes last."""
        spec, typed = flags.spec_of(self._arguments[2]), set(map(flags.option_name, self._arguments))
        for name, field in spec.options.model_fields.items() if spec and self.modules else ():
            if (
                isinstance(field.json_schema_extra, dict)
                and field.json_schema_extra.get("promotes")
                and name not in typed
            ):

                def option(names: tuple[str, ...], key: str = name) -> list[str]:
                    return ["-O", f"{key}={','.join(names)}"] if names else []

                simulated = functools.cache(lambda names, option=option: self._drafted(option(names)).accuracy())
                if self._meets(self._draft.accuracy(), 0) or self._meets(simulated(("*",)), 0):
                    yield option, simulated
        yield (
            lambda names: [part for name in names for part in ("--keep-float", name)],
            functools.cache(lambda names: self._draft.accuracy(self._with_inner(names))),
        )

    def attempts(self, flags_for: Flags, accuracy_of: Simulation) -> Iterator[tuple[rows.Row, etx.ExportResult | None]]:
        """Lowered candidates. Each one's measured accuracy moves the target for the next, up or down."""
        aim, fewest, tried = _MARGIN_DB, 0, list[tuple[str, ...]]()
        while len(tried) < _MOST_PROOFS and (promoted := self._cheapest(accuracy_of, aim, fewest)) not in tried:
            tried.append(promoted)
            row, result = self._prove(promoted, flags_for(promoted))
            yield row, result
            if not self.modules or not (result or row["code"] == "quantization-loss"):
                return
            simulated = self._budget.decibels(accuracy_of(promoted)) or 0
            if result and not self._budget.misses(row | {"bytes": 0}):
                # A backend may do better than PyTorch's simulation, as XNNPACK does with a scale for each row.
                is_steered = (self._budget.min_sqnr, self._budget.max_kl) != (None, None)
                gain = self._lowered(result) - simulated if promoted and is_steered else 0
                if fewest or not gain > _WORTH_ANOTHER_DB or len(tried) > 1:
                    return
                aim = _MARGIN_DB - gain
            elif len(tried) > 1 and not fewest:  # The cheaper one fell short, so the next lies between the two.
                aim, fewest = (aim + _MARGIN_DB) / 2, len(promoted) + 1
            else:
                aim, fewest = (
                    max(aim, simulated - (self._budget.decibels(row) or simulated - 3) + _MARGIN_DB),
                    len(promoted) + 1,
                )

    def _lowered(self, result: etx.ExportResult) -> float:
        try:
            return self._budget.decibels(self._draft.accuracy_of(result)) or -math.inf
        except etx.EtxError:  # Some programs run only within their export.
            return -math.inf

    def _with_inner(self, names: Sequence[str]) -> set[str]:
        return {other for other in self.modules for name in names if f"{other}.".startswith(f"{name}.")}

    def _share(self, names: Sequence[str], cost: str) -> float:
        total = sum(counts[cost] for counts in self.modules.values())
        return sum(self.modules[name][cost] for name in self._with_inner(names)) / (total or 1)

    def _meets(self, accuracy: Accuracy, aim: float) -> bool:
        sqnr, divergence = accuracy["sqnr_db"], accuracy.get("kl_divergence", 0) * 10 ** (aim / 10)
        return not self._budget.misses({**accuracy, "sqnr_db": sqnr and sqnr - aim, "kl_divergence": divergence})

    def _cheapest(self, accuracy_of: Simulation, aim: float, fewest: int) -> tuple[str, ...]:
        """The shortest run of the best buys that meets the floor, less those that it then can do without."""
        if not self.modules or (not fewest and self._meets(accuracy_of(()), aim)):
            return ()
        noise = {item["name"]: sensitivity.noise(item) for item in self._ranking}
        # Even a module with no weights costs something, in conversions.
        order = sorted(noise, key=lambda name: -noise[name] / (self._share([name], self._cost) + 0.1 / len(noise)))
        counts = range(min(max(fewest, 1), len(order) - 1), len(order) - 1)
        first = bisect.bisect_left(counts, True, key=lambda count: self._meets(accuracy_of(tuple(order[:count])), aim))
        chosen = order[: counts.start + first]
        for name in sorted(chosen[:-1], key=noise.__getitem__)[:_MOST_PRUNED]:
            rest = tuple(other for other in chosen if other != name)
            if len(rest) >= fewest and self._meets(accuracy_of(rest), aim):
                chosen = list(rest)
        return tuple(name for name in chosen if name not in self._with_inner([o for o in chosen if o != name]))

    def _prove(self, promoted: tuple[str, ...], more: list[str]) -> tuple[rows.Row, etx.ExportResult | None]:
        result = None
        try:
            result = self._drafted(more, self._holds_out).export()
            row = rows.of_manifest(result.manifest)
        except etx.EtxError as error:
            row = workers.failure(error)
        in_float = self._share(promoted, "products") if "--keep-float" in more else 0
        ranking = self._ranking if promoted else []
        facts = {"promoted": promoted, "float_share": round(in_float, 4), "modules": ranking}
        return row | facts | {"arguments": [*self._arguments, *more]}, result
