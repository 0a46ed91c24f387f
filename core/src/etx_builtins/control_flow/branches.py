"""Count which sides of the model's branches the samples take, and make probes for the remaining sides."""

from __future__ import annotations

import collections
import itertools
from typing import Any

from etx.data.samples import Sample
from etx.errors import UnavailableError
from etx.graph import control_flow, programs
from etx.job.method import Method
from etx.spec.extensions import ProbeSource
from etx_builtins.control_flow import branch_inputs
from etx_builtins.control_flow.branch_inputs import SIDES, Side

# A model with state is called up to this many more times, to reach a branch that waits for a count or a sum.
_MOST_CALLS = 1024


class BranchCoverage(ProbeSource):
    """A source of probes that runs the captured graph on each sample, and counts the branch sides that it takes."""

    def __init__(self, method: Method) -> None:
        self._method, self._sides = method, branch_inputs.sides_of(method)
        self._run = programs.eager(method.captured) if method.captured and self._sides else None
        self._counts, self._probed = collections.Counter[Side](), set[Side]()
        flows = control_flow.find_flows(method.captured) if method.captured else []
        self._outermost = {site: flow.site for node, flow in flows for site in control_flow.sites_at(node)}

    @property
    def _untaken(self) -> list[Side]:
        taken = {self._in_source(side) for side in self._sides if self._counts[side] or side in self._probed}
        return [side for side in self._sides if self._in_source(side) not in taken]

    def _in_source(self, side: Side) -> tuple[Any, ...]:
        """A Python branch has a cond on each path that leads to it, and some paths no input can take. They are one."""
        return self._outermost[side[0]], side[0].place, side[1]

    def add(self, sample: Sample, is_probe: bool) -> None:
        taken = branch_inputs.sides_taken(self._run, sample) if self._run else set()
        (self._probed if is_probe else self._counts).update(taken)

    def realistic(self, first: Sample) -> list[Sample]:
        """Return as many repetitions of ``first`` as a model with state needs to reach further branches."""
        numbers = range(1, self._calls_needed(first) + 1)
        return [Sample(f"call {number} of those that lead to a branch", first.tensors) for number in numbers]

    def _calls_needed(self, sample: Sample) -> int:
        """Return how many more calls with ``sample`` reach every untaken side that repeating it can reach."""
        if not (self._method.state and self._method.captured and self._run and (untaken := set(self._untaken))):
            return 0
        run, needed = programs.eager(self._method.captured), 0
        state = {name: self._run.module.get_buffer(name) for name in self._method.state}  # type: ignore[attr-defined]
        for number in range(1, _MOST_CALLS + 1):
            taken = branch_inputs.sides_taken(
                run, Sample(sample.label, sample.tensors, state=state if number == 1 else {})
            )
            needed, untaken = number if taken & untaken else needed, untaken - taken
            if not untaken:
                break
        return needed

    def unusual(self, first: Sample) -> list[Sample]:
        """Return probes for the sides that nothing has taken yet. Those sides count as taken from now on."""
        found: list[Sample] = []
        for side in (side for side in self._untaken if side in self._untaken):  # Finding one may settle the next.
            own = list(itertools.islice(branch_inputs.samples_reaching(self._method, first, side), 2))
            self._probed |= {side} if own else set()
            found += own
        return found

    def report(self) -> dict[str, list[dict[str, Any]]]:
        """Return the manifest's ``branches``.

        Raise an error if a side has never run, since that side is not verified.
        """
        for site, number in self._untaken:
            raise UnavailableError(
                f"No sample and no probe takes the {SIDES[number]} branch of the cond at {site.place}.",
                "Give a sample that does, with --eval or evaluation=.",
                code="cannot-verify",
            )
        counts, places = collections.Counter[Any](), dict[Any, None]()
        for side in self._sides:
            counts[self._in_source(side)] += self._counts[side]
            places[self._in_source(side)[:2]] = None
        branches = [
            {
                "method": self._method.name,
                "place": place[1],
                **{name: counts[*place, number] for number, name in enumerate(SIDES)},
                "probed": [name for number, name in enumerate(SIDES) if not counts[*place, number]],
            }
            for place in places
        ]
        return {"branches": branches} if branches else {}
