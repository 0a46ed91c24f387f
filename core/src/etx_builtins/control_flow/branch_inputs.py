"""Find which sides of the model's branches a sample takes, and search for inputs that take a given side."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from etx.data.samples import Sample
from etx.errors import EtxError, boundary
from etx.graph import control_flow, programs
from etx.job.group import set_state
from etx.job.method import Function, Method
from etx.program.signature import packed

# A ``cond``, and 0 for its true side or 1 for its false one.
Side = tuple[control_flow.Site, int]
SIDES = ("true", "false")
_Change = Callable[[torch.Tensor], torch.Tensor]


def sides_of(method: Method) -> list[Side]:
    sites = control_flow.sites_in(method.captured) if method.captured else []
    return [(site, number) for site in sites if site.place for number in (0, 1)]


def sides_taken(run: Function, sample: Sample) -> set[Side]:
    """Return the sides that the sample takes when ``run``, the captured graph, is called on it.

    The result is empty if the graph refuses the sample or returns NaN.
    """
    taken: set[Side] = set()

    def listen(site: control_flow.Site, number: int, _: Sequence[torch.Tensor]) -> None:
        taken.add((site, number))

    with contextlib.suppress(EtxError), boundary("The sample was refused"), control_flow.listening(listen):
        set_state(run.module, sample.state)  # type: ignore[attr-defined]
        if not any(output.isnan().any() for output in run(sample.tensors)):
            return taken
    return set()


def samples_reaching(method: Method, sample: Sample, side: Side) -> Iterator[Sample]:
    """Yield variants of ``sample`` that take ``side`` in a first call. The most similar variants come first."""
    assert method.captured is not None
    label = f"values that take the {SIDES[side[1]]} branch at {side[0].place}"
    run = programs.eager(method.captured)
    for tensors in _variants(sample.tensors):
        if side in sides_taken(run, candidate := replace(sample, label=label, tensors=tensors)):
            yield candidate
        run = programs.eager(method.captured) if method.state else run


def _variants(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield variants of the inputs. Each changes either one input, or all float inputs together."""
    floats = [index for index, x in enumerate(tensors) if x.is_floating_point()]
    for index, x in enumerate(tensors):
        if not (x.is_floating_point() or x.is_complex()):
            others = [~x] if x.dtype == torch.bool else [x + 1, x - 1, x * 8, x * 1024, -x]
            for new in (*others, *(torch.full_like(x, value) for value in range(2 if x.dtype == torch.bool else 9))):
                yield [*tensors[:index], new, *tensors[index + 1 :]]
    for change in _FLOAT_CHANGES:
        for chosen in (*([index] for index in floats), *([floats] if len(floats) > 1 else [])):
            yield [packed(change(x)) if index in chosen else x for index, x in enumerate(tensors)]


def _scaled(factor: float) -> _Change:
    return lambda x: x * factor


def _shifted(offset: float) -> _Change:
    return lambda x: x + offset * (float(x.abs().nan_to_num(0, 0).mean()) or 1.0)


def _with_first(value: float) -> _Change:
    return lambda x: x.flatten().index_fill(0, torch.arange(min(x.numel(), 1)), value).view(x.shape)


_FLOAT_CHANGES: list[_Change] = [
    torch.neg,
    torch.abs,
    lambda x: -x.abs(),
    *(
        change
        for size in (2, 4, 16, 256, 16384)
        for change in (_scaled(size), _scaled(1 / size), _scaled(-size), _shifted(size / 2), _shifted(-size / 2))
    ),
    torch.zeros_like,
    torch.ones_like,
    _with_first(torch.nan),
    _with_first(torch.inf),
]
