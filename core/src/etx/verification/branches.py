"""Which sides of the model's branches the samples take."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from etx.data.samples import Sample
from etx.graph import control_flow, programs
from etx.job.method import Method
from etx.spec.context import Context
from etx.verification.expectation import results_of

_SIDES = ("true", "false")


class Branches:
    """Counts the samples that take each side, by running the captured graph."""

    def __init__(self, method: Method) -> None:
        sites = control_flow.sites_in(method.captured) if method.captured else []
        self._method, self._sites = method, [site for site in sites if site.place]
        self._run = programs.eager(method.captured) if method.captured and self._sites else None
        self._counts: collections.Counter[tuple[control_flow.Site, int]] = collections.Counter()

    def add(self, sample: Sample) -> None:
        taken = set()

        def listen(site: control_flow.Site, number: int, _: Sequence[torch.Tensor]) -> None:
            taken.add((site, number))

        if run := self._run:
            with control_flow.listening(listen):
                results_of(lambda: run, [sample])
        self._counts.update(taken)

    def report(self, context: Context) -> list[dict[str, Any]]:
        """For the manifest."""
        found = []
        for site in self._sites:
            counts = {side: self._counts[site, number] for number, side in enumerate(_SIDES)}
            found.append({"method": self._method.name, "place": site.place, **counts})
            if untaken := " or ".join(side for side, count in counts.items() if not count):
                context.warn(
                    f"No sample takes the {untaken} branch of the cond at {site.place}, so it may be wrong unseen. "
                    "Give samples that do, with --eval or evaluation=.",
                    code="untaken-branch",
                )
        return found
