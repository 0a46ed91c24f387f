"""Find what real use will bring that the calibration samples lack, and make up samples that stand in for it.

An input may be constant in every sample, such as a mask of ones or a state of zeros. A buffer may keep growing after
the last sample. The samples may rarely take one side of a branch.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from etx.data.samples import Sample
from etx.errors import EtxError, UsageError, boundary
from etx.graph import nan_checks, programs
from etx.job.group import set_state
from etx.job.method import Function, Method
from etx.job.selection import Selection
from etx.program.signature import made_up, noise, packed
from etx.verification.probes import is_flat
from etx_builtins.control_flow import branch_inputs
from etx_builtins.control_flow.bodies import BodySelection
from etx_builtins.control_flow.branch_inputs import Side
from etx_builtins.generation import generates

# If the magnitude of a value cannot be known, a value this many times as large is tried.
_FAR_FACTOR = 64
# The ranges in a branch are trusted once this many samples take it, or a quarter of all samples.
_ENOUGH_SAMPLES = 4
_KEPT_SAMPLES = 32
# A model with state is called as often as this many multiplications allow, within these limits.
_MOST_CALLS, _FEWEST_CALLS, _MOST_PRODUCTS = 256, 32, 2e10
# A buffer is growing if the second half of those calls moves it this many times as far from its start as the first.
_GROWTH = 1.1


@dataclass(frozen=True)
class CalibrationGap:
    """One way in which the calibration samples differ from real use.

    ``samples`` are made up to show which ranges the gap would break. ``probes`` are those that are realistic enough to
    verify on. ``sides`` are the branch sides whose results the calibration samples do not show. ``is_total`` means that
    no range is known at all.
    """

    reason: str
    samples: Sequence[Sample] = ()
    probes: Sequence[Sample] = ()
    sides: Collection[Side] = ()
    is_total: bool = False

    @property
    def is_realistic(self) -> bool:
        """Tell whether the made-up samples show all that real use will bring, as padding does for a mask of ones."""
        return not self.sides and len(self.samples) == len(self.probes) > 0


def find_gaps(method: Method, selection: Selection) -> list[CalibrationGap]:
    """Return the gaps in the calibration samples of a method, or of a body of its control flow."""
    if not isinstance(selection, BodySelection):
        return _gaps_in_samples(method, selection.for_calibration(method, [])[1])
    found = find_gaps(selection.whole, selection.of_whole)
    # Verification runs the whole method, so the probes remain inputs of the whole method.
    probes = [probe for gap in found for probe in gap.probes]
    for gap in (gap for gap in found if selection.side in gap.sides):
        return [CalibrationGap(gap.reason, probes=probes, is_total=True)]
    if next(iter(selection.for_calibration(method, [])[1]), None) is None:
        return [CalibrationGap("no sample reaches the body of a branch or a loop", probes=probes, is_total=True)]
    return [replace(gap, samples=list(_reaching_the_body(gap.samples, selection))) for gap in found]


def _reaching_the_body(samples: Iterable[Sample], selection: BodySelection) -> Iterator[Sample]:
    for sample in samples:
        with contextlib.suppress(UsageError):  # The model may refuse a made-up sample.
            yield from selection.of([sample])


def _gaps_in_samples(method: Method, samples: Iterable[Sample]) -> list[CalibrationGap]:
    """Return the gaps of a whole method. ``samples`` is read only as far as needed, mostly just the first sample."""
    sides, taken = branch_inputs.sides_of(method), collections.Counter[Side]()
    run = programs.eager(method.captured) if method.captured and sides else None
    has_state = bool(method.state) and not generates(method)
    seen, constant, count = list[Sample](), dict[int, Any](), 0
    for count, sample in enumerate(samples, 1):
        real = ((index, x) for index, x in enumerate(sample.tensors) if x.numel() and not x.is_complex())
        values = {index: x.flatten()[0].item() for index, x in real if is_flat(x)}
        constant = {index: value for index, value in values.items() if count == 1 or constant.get(index) == value}
        seen += [sample] if count <= (_KEPT_SAMPLES if has_state else 1) else []
        taken.update(branch_inputs.sides_taken(run, sample) if run else ())
        if not (constant or run or (has_state and count < _KEPT_SAMPLES)):
            break
    if generates(method) or (count == 1 and len(constant) == len(method.example)):
        constant = {}  # A prompt's position is always 0. A single constant sample is all that the user has.
    rare = [side for side in sides if taken[side] < max(min(_ENOUGH_SAMPLES, count // 4), 1)]
    return [
        *(_constant_input_gap(method, seen[0], index) for index in constant),
        *(_state_gaps(method, seen) if has_state else ()),
        *(_branch_gap(method, seen[0], side) for side in rare),
        *(_nan_gaps(method, seen[0]) if seen else ()),
    ]


def _constant_input_gap(method: Method, sample: Sample, index: int) -> CalibrationGap:
    """Return the gap for an input that has the same value in every sample."""
    name, x = method.signature.inputs[index].name, sample.tensors[index]
    value = x.flatten()[0].item()

    def with_input(new: torch.Tensor) -> Sample:
        tensors = [*sample.tensors[:index], packed(new.to(x.dtype)), *sample.tensors[index + 1 :]]
        return replace(sample, label=f"other values for {name}", tensors=tensors)

    far: list[torch.Tensor] = []
    if x.is_floating_point() and value == 0:  # This is probably a state, or an additive mask.
        likely = [noise(x.shape, torch.float64, index) / 2]
        far = [likely[0] * _FAR_FACTOR, likely[0] * -_FAR_FACTOR]
    elif value in (0, 1) and x.numel() > 1:  # This is probably a mask. Pad it after its first third.
        axis = max(number for number, size in enumerate(x.shape) if size > 1)
        padding = torch.arange(x.size(axis)).view(-1, *[1] * (x.dim() - axis - 1)) >= max(x.size(axis) // 3, 1)
        likely = [x.masked_fill(padding, 1 - value)]
    elif x.dtype == torch.bool:
        likely = [~x]
    elif x.is_floating_point():
        likely, far = [x / 2, x * 2], [x * 8, x / 8]
    else:  # This is probably a length, or an index into a table.
        likely, far = [x // 2] if value > 1 else [1 - x], [x + 1, x * 8 + 7]
    probes = list(map(with_input, likely))
    return CalibrationGap(f"{name} is {value:g} in every sample", [*probes, *map(with_input, far)], probes)


def _nan_gaps(method: Method, sample: Sample) -> Iterator[CalibrationGap]:
    """Yield a gap for the values that the model substitutes for NaN, if it checks its inputs for NaN."""
    if any(checked := nan_checks.checked_inputs(method.program)):
        pairs = zip(sample.tensors, checked, strict=True)
        tensors = [nan_checks.with_gaps(x) if is_checked else x for x, is_checked in pairs]
        yield CalibrationGap(
            "the model looks for NaN, and the samples have few or none", [replace(sample, tensors=tensors)]
        )


def _state_gaps(method: Method, seen: Sequence[Sample]) -> Iterator[CalibrationGap]:
    """Yield the gaps of a model with state.

    The model runs for far more calls than there are samples, and a buffer that is still growing then is extrapolated.
    """
    count = int(min(max(_MOST_PRODUCTS / (programs.products(method.program) + 1), _FEWEST_CALLS), _MOST_CALLS))
    own = _BufferHistory(method.reference(), method.state, seen, count)
    growing, shared = set(own.growing), method.group.shared
    for other in (name for name in shared if name != method.name):
        inputs = [made_up(spec, seed) for seed, spec in enumerate(method.group.signatures[other].inputs)]
        course = _BufferHistory(method.group.references[other](), shared[other], [Sample("", inputs)], _FEWEST_CALLS)
        names = {shared[other][name] for name in course.growing}
        growing |= {name for name, common in shared.get(method.name, {}).items() if common in names}
    idle = {name for name in own.idle if own.last[name].is_floating_point() and name not in seen[-1].state}
    for name in sorted(growing | idle):
        moved = own.last[name] - own.first[name]
        far = own.first[name] + (moved if moved.any() else noise(moved.shape, torch.float64, 0)) * _FAR_FACTOR
        reason = f"no sample changes the buffer {name}" if name in idle - growing else f"the buffer {name} can grow"
        yield CalibrationGap(reason, [replace(seen[0], state=own.last | {name: far})])
    yield CalibrationGap("later calls take the state further", [replace(sample, state=own.last) for sample in seen[:4]])


class _BufferHistory:
    """A record of how the buffers ``names`` change while ``function`` is called on ``samples`` again and again."""

    def __init__(self, function: Function, names: Collection[str], samples: Sequence[Sample], count: int) -> None:
        module: Any = function.module  # type: ignore[attr-defined]
        names = [name for name, value in module.named_buffers() if name in names and not value.is_complex()]

        def state() -> dict[str, torch.Tensor]:
            return {name: module.get_buffer(name).detach().to(torch.float64, copy=True) for name in names}

        set_state(module, samples[-1].state)
        self.first = self.last = state()
        distances: dict[str, list[float]] = {name: [] for name in names}
        with contextlib.suppress(EtxError), boundary("A cache may be full sooner"):
            for sample in itertools.islice(itertools.cycle(samples), count):
                function(sample.tensors)
                self.last = state()
                for name in names:
                    distances[name].append(float((self.last[name] - self.first[name]).nan_to_num(0, 0, 0).abs().sum()))
        self.idle = [name for name, found in distances.items() if not any(found)]
        self.growing = [
            name
            for name, found in distances.items()
            if len(found) > 1 and max(found) > _GROWTH * max(found[: len(found) // 2])
        ]


def _branch_gap(method: Method, sample: Sample, side: Side) -> CalibrationGap:
    found = list(itertools.islice(branch_inputs.samples_reaching(method, sample, side), 3))
    return CalibrationGap(f"too few samples take a branch at {side[0].place}", found, found[:1], [side])
