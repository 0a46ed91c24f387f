"""Which samples an export calibrates and verifies on."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etx.data import samples
from etx.data.samples import Sample
from etx.job import Job
from etx.signature import Signature
from etx.specs import Model

# Raw data, such as a folder of photographs, is often far larger than an export needs.
DEFAULT_MAX_SAMPLES = 200
_HOLD_BACK_EVERY = 5


def stream(job: Job, role: str, source: Any, signature: Signature, model: Model) -> Iterator[Sample]:
    """The samples of ``source``, up to the limit."""
    is_raw = isinstance(source, str | os.PathLike) and model.builtin_samples is not None
    limit = job.request.max_samples or (DEFAULT_MAX_SAMPLES if is_raw else None)
    found = samples.stream(role, source, signature, model, job.context)
    yield from itertools.islice(found, limit)
    if limit and next(found, None) is not None:
        job.context.note(f"Only {limit} of the {role} samples were used. --max-samples raises the limit.")


def builtin(job: Job, signature: Signature, model: Model) -> Iterator[Sample]:
    assert model.builtin_samples is not None
    return samples.stream(
        "built-in", model.builtin_samples(samples.described(signature)), signature, model, job.context
    )


def holding_back(data: Iterable[Sample], held: list[Sample], most: int) -> Iterator[Sample]:
    """``data`` without every fifth sample, which goes to ``held``. Of two to four samples, the last does."""
    for number, (sample, following) in enumerate(itertools.pairwise(itertools.chain(data, [None])), 1):
        assert sample is not None
        is_last_chance = following is None and number > 1 and not held
        if (number % _HOLD_BACK_EVERY == 0 and len(held) < most) or is_last_chance:
            held.append(dataclasses.replace(sample, label=f"held-out {sample.label}"))
        else:
            yield sample
