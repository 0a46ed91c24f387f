"""The values that a program is judged on, none of which its export saw, and what counts as right."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from database import RANDOM, Sample
from torch import Tensor

# PyTorch does not say which of several equal values these give the index of.
_ANY_INDEX = {"topk", "kthvalue", "median", "nanmedian", "mode"}
# These are defined only if that tensor of theirs is sorted.
_SORTED = {"searchsorted": 0, "bucketize": 1, "histogram": 1}
_DRAWS = 300

Run = Callable[[list[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Precision:
    """The relative error that a program may have, and the factor that makes a float large."""

    tolerance: float
    large: float
    dtype: torch.dtype


FLOAT32, FLOAT16 = Precision(2e-4, 1000.0, torch.float32), Precision(2e-2, 4.0, torch.float16)


def _changes(precision: Precision) -> dict[str, Callable[[Tensor], Tensor]]:
    def by_type(floats: Callable[[Tensor], Tensor], integers: Callable[[Tensor], Tensor], share: float) -> Callable:
        def change(x: Tensor) -> Tensor:
            if x.dtype == torch.bool:
                return torch.rand(x.shape) < share
            return floats(x).to(precision.dtype).to(x.dtype) if x.is_floating_point() else integers(x)

        return change

    def small(x: Tensor) -> Tensor:
        return torch.randint(-2, 3, x.shape)

    return {
        "other": by_type(lambda x: x.flatten().roll(1).reshape(x.shape) * 0.7, lambda x: x.flip(-1), 0.5),
        "negative": by_type(lambda x: -x.abs() - 0.25, lambda x: -x.abs() - 1, 0.2),
        "large": by_type(lambda x: x * precision.large, lambda x: x * 100_000_007 + small(x), 1),
        "zero": by_type(torch.zeros_like, torch.zeros_like, 0),
        "tied": by_type(lambda x: small(x) / 2, small, 0.8),
    }


def fault(name: str, samples: list[Sample], run: Run, precision: Precision) -> str | None:
    """Return how the program differs from PyTorch, or None."""
    if name in RANDOM:
        return _fault_of_noise(name, samples, run)
    for label, change in _changes(precision).items():
        inputs = [next(_accepted(name, sample, change, label)) for sample in samples]
        try:
            results = iter(run([x.clone() for tensors in inputs for x in tensors]))
        except Exception as error:
            return f"It fails on {label} values: {error}"
        for number, (sample, tensors) in enumerate(zip(samples, inputs, strict=True)):
            wanted = sample.call(name, [x.clone() for x in tensors])
            for index, (want, slack) in enumerate(zip(wanted, _slack(name, sample, tensors, wanted), strict=True)):
                got = next(results)
                if not (name in _ANY_INDEX and index and tensors[0].unique().numel() < tensors[0].numel()):
                    if problem := _difference(want, got, slack, precision.tolerance):
                        return f"On {label} values, result {index} of sample {number} {problem}."
    return None


def _accepted(name: str, sample: Sample, change: Callable[[Tensor], Tensor], label: str) -> Iterator[list[Tensor]]:
    """Change all of the sample's values if PyTorch takes that, or else only its first tensor, or else nothing."""
    # Such integers are sizes, and PyTorch would try to allocate that much.
    is_size = label == "large" and name in ("bincount", "nn.functional.one_hot")
    for chosen in () if is_size else (sample.data, sample.data[:1]):
        tensors = [change(x).contiguous() if n in chosen else x for n, x in enumerate(sample.tensors)]
        if (n := _SORTED.get(name, len(tensors))) < len(tensors):
            tensors[n] = sample.tensors[n] if len(tensors) > 2 else tensors[n].sort().values
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            sample.call(name, [x.clone() for x in tensors])
            yield tensors
    yield sample.tensors


def _slack(name: str, sample: Sample, tensors: list[Tensor], wanted: list[Tensor]) -> list[Tensor]:
    """Return for each element how far PyTorch's own result moves in float64, or when inputs move by a last place."""

    def moved(x: Tensor) -> Tensor:
        is_exact = x * 2 == (x * 2).round()  # Ties and zeros must stay.
        return x.where(is_exact, x * (1 + 2e-7 * torch.randn(x.shape)))

    slack = [torch.zeros(want.shape, dtype=torch.float64) for want in wanted]
    for change in (torch.Tensor.double, moved, moved, moved):
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            others = sample.call(name, [change(x) if x.dtype == torch.float32 else x.clone() for x in tensors])
            distances = [(_wide(other) - _wide(want)).abs() for other, want in zip(others, wanted, strict=True)]
            slack = [old.maximum(new.nan_to_num(torch.inf)) for old, new in zip(slack, distances, strict=True)]
    return slack


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _difference(want: Tensor, got: Tensor, slack: Tensor, tolerance: float) -> str | None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {got.dtype} {list(got.shape)}, and not {want.dtype} {list(want.shape)}"
    if want.is_floating_point() or want.is_complex():
        # Where PyTorch gives NaN or Inf, the input was outside the operator's domain.
        is_judged = want.isfinite()
        sizes = _wide(want).abs().where(is_judged, 0)
        typical = float(sizes[sizes > 0].median() + sizes.max() / 100) if sizes.any() else 0
        tolerance = max(tolerance, 2 * torch.finfo(want.dtype).eps)
        allowed = tolerance * (sizes + typical + 0.01) + 8 * slack
        is_wrong = is_judged & ~((_wide(got) - _wide(want)).abs().nan_to_num(torch.inf, torch.inf) <= allowed)
    else:
        is_wrong = (got != want) & (slack == 0)
    return f"has {got[is_wrong][0].item()} for {want[is_wrong][0].item()}" if is_wrong.any() else None


def _fault_of_noise(name: str, samples: list[Sample], run: Run) -> str | None:
    """Compare the distribution of each result over many calls, by the statistic of Kolmogorov and Smirnov."""
    inputs = [x for sample in samples for x in sample.tensors]
    ours = [[x.clone() for x in run([x.clone() for x in inputs])] for _ in range(_DRAWS)]
    theirs = [[x for s in samples for x in s.call(name, [x.clone() for x in s.tensors])] for _ in range(_DRAWS)]
    for index, (got, want) in enumerate(zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)):
        if (got[0].shape, got[0].dtype) != (want[0].shape, want[0].dtype):
            return f"Result {index} has another shape or type."
        a, b = (torch.stack(side).reshape(_DRAWS, -1)[:, :16].T.double().sort().values for side in (got, want))
        points = torch.cat([a, b], 1)
        gaps = torch.searchsorted(a.contiguous(), points, right=True) - torch.searchsorted(
            b.contiguous(), points, right=True
        )
        if gaps.abs().max() > 0.25 * _DRAWS:  # Chance gives that once in 10⁸ times.
            return f"Result {index} has another distribution."
    return None
