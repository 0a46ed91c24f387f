"""Decide who is to blame when another export changes after the plugin under test was used."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import etx

EMPTY = "the empty recipe"


class Checksums(NamedTuple):
    """These are the checksums of two programs, by recipe, before and after a plugin was used.

    One recipe is the empty one. The other belongs to another plugin, and is called the witness.
    """

    before: Mapping[str, str | None]
    after: Mapping[str, str | None]

    @property
    def changed(self) -> list[str]:
        return [name for name in self.before if self.before[name] != self.after[name]]


def witnesses(prefix: str, recipes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the recipes whose bytes may be watched: one for each other plugin, with plain float ones first."""
    others = [item["name"] for item in recipes if item["available"] and not item["name"].startswith(f"{prefix}/")]
    by_plugin: dict[str, str] = {}
    for name in sorted(others, key=lambda name: not name.endswith("/fp32")):
        by_plugin.setdefault(name.partition("/")[0], name)
    return list(by_plugin.values())


def problems(prefix: str, trial: Checksums | etx.EtxError) -> list[str]:
    if isinstance(trial, etx.EtxError):
        return [f"{prefix}: {trial.cause}"]
    return [f"After {prefix} was used, {name} gave other bytes than before." for name in trial.changed]


def fault_of_witness(witness: str, trial: Checksums | etx.EtxError, control: Checksums | etx.EtxError) -> str | None:
    """Return the witness's own fault, or None if the plugin under test is to blame for the ``trial``.

    The ``control`` made the same exports in a new process, and never used the plugin under test.
    """
    if isinstance(control, etx.EtxError):
        return f"{witness} fails on its own ({control.cause})"
    if EMPTY in control.changed:
        return f"{witness} changes the bytes of {EMPTY}"
    # A time stamp can be the same for two exports that follow each other, and differ between the two processes.
    if control.changed or (isinstance(trial, Checksums) and trial.before[witness] != control.before[witness]):
        return f"{witness} gives different bytes from one export to the next"
    return None
