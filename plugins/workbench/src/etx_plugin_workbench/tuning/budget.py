"""What a program must meet, and which of several is the best."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import etx
from etx_plugin_workbench import rows

Accuracy = Mapping[str, Any]

# Past these, verification would otherwise refuse what the user accepts.
_USUAL_FLOOR_DB, _USUAL_MAX_KL = 10, 1.0
# Latencies that are this near are equal, and size decides.
_NOISE = 1.02
# 0.98 - 0.97 is a little over 0.01.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Budget:
    """``max_drop`` is by the name that a metric has in the manifest."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_size: int | None = None
    goal: str = "speed"
    max_kl: float | None = None
    max_drop: Mapping[str, float] = field(default_factory=dict)

    @property
    def limits_noise(self) -> bool:
        return (self.min_sqnr, self.max_kl) != (None, None)

    @property
    def limits_error(self) -> bool:
        return self.limits_noise or self.min_agreement is not None or bool(self.max_drop)

    @property
    def limits_size(self) -> bool:
        return self.goal == "size" or self.max_size is not None

    def decibels(self, accuracy: Accuracy) -> float | None:
        """What a search steers by. KL divergence grows as the power of the noise does."""
        if self.max_kl is None or accuracy.get("kl_divergence") is None:
            return accuracy.get("sqnr_db")
        return etx.decibels(1, max(accuracy["kl_divergence"], 0))

    def shortfall(self, accuracy: Accuracy) -> float:
        """The decibels by which the noise must fall to meet the SQNR and the KL divergence. Negative if it may rise."""
        found = [-math.inf]
        if self.min_sqnr is not None and accuracy.get("sqnr_db") is not None:
            found.append(self.min_sqnr - accuracy["sqnr_db"])
        if self.max_kl is not None and accuracy.get("kl_divergence"):
            found.append(etx.decibels(accuracy["kl_divergence"], self.max_kl))
        return max(found)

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
            found[f"KL divergence over {self.max_kl:g}"] = etx.decibels(row["kl_divergence"], self.max_kl)
        if self.max_size is not None and row.get("bytes", 0) > self.max_size:
            found[f"larger than {self.max_size:,} bytes"] = 2 * etx.decibels(row["bytes"], self.max_size)
        for name, most in self.max_drop.items():
            figures = (row.get("metrics") or {}).get(name)
            if figures is None and "status" in row:  # A simulation may leave a metric out, and a proof may not.
                found[f"{name} was not measured"] = math.inf
            elif figures and not figures["drop"] <= most + _ROUNDING:
                found[f"{name} worse by over {most:g}"] = 2 * etx.decibels(figures["drop"], most or _ROUNDING)
        return found

    def floor_flags(self) -> list[str]:
        is_low = self.min_sqnr is not None and self.min_sqnr < _USUAL_FLOOR_DB
        is_high = self.max_kl is not None and self.max_kl > _USUAL_MAX_KL
        return [f"--min-sqnr={self.min_sqnr}"] * is_low + [f"--max-kl={self.max_kl}"] * is_high

    def measuring_flags(self) -> list[str]:
        # A floor of nothing has agreement measured even where the output is not named as logits.
        found = ["--min-agreement=0"] * (self.min_agreement is not None)
        if self.max_kl is not None:  # A model that does not generate is then refused.
            found.append(f"--max-kl={max(self.max_kl, _USUAL_MAX_KL)}")
        return found

    def ranked(self, table: Sequence[rows.Row]) -> list[rows.Row]:
        """The programs that meet it, the best first; then the others, the nearest first."""
        programs = [row for row in table if rows.has_program(row)]
        fitting = [row for row in programs if not self.misses(row)]
        clocks = list(dict.fromkeys(map(rows.clock, fitting)))
        quickest = min((row["latency_ms"] for row in fitting if row["latency_ms"]), default=0)

        def cost(row: rows.Row) -> tuple[float, ...]:
            if self.goal == "size":
                return row["bytes"], rows.error(row)
            if (clock := rows.clock(row)) == "latency_ms":
                return clocks.index(clock), max(row[clock], quickest * _NOISE), row["bytes"]
            # No estimate counts the work that an NPU leaves to the CPU, where it is slower by far.
            return clocks.index(clock), row["float_share"], row["cycles"] or 0, row["bytes"]

        missing = [row for row in programs if self.misses(row)]
        return [*sorted(fitting, key=cost), *sorted(missing, key=lambda row: sum(self.misses(row).values()))]
