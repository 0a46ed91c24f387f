"""Compute the differences between two sequences of outputs, some of which may be logits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from etx.data.samples import Sample
from etx.data.sequences import BoundCall, Outputs
from etx.job.method import Method
from etx.sqnr import decibels
from etx.verification import alignment
from etx.verification.error_stats import ErrorStats, compare
from etx.verification.measure import check_shapes, score

# A divergence that is NaN or infinite is reported as this, since strict JSON has neither.
MOST_KL = 1e6


def kl_divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the KL divergence of the program's distribution from the model's, in nats, summed over the rows."""
    wanted, got = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    total = float(torch.where(wanted.isneginf(), 0, wanted.exp() * (wanted - got)).sum())
    return min(max(total, 0), MOST_KL) if math.isfinite(total) else MOST_KL


def _centre(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Subtract from each row its mean over the tokens that ``expected`` does not rule out.

    An offset changes no probability, and would hide errors if it counted as signal.
    """
    likely = expected > expected.amax(-1, keepdim=True) - 1000
    return logits - torch.where(likely, logits, 0).sum(-1, keepdim=True) / likely.sum(-1, keepdim=True)


@dataclass
class Differences:
    """The accumulated errors of some calls.

    ``outputs`` is keyed by the names of the method and the output. ``worst`` holds the lowest score of any single call,
    and a description of where it occurred.
    """

    outputs: dict[tuple[str, str], ErrorStats] = field(default_factory=dict)
    logits: ErrorStats = field(default_factory=ErrorStats)
    kl_sum: float = 0.0
    worst: tuple[float, str] = (math.inf, "")

    @classmethod
    def between(
        cls,
        methods: Sequence[Method],
        calls: Sequence[BoundCall],
        expected: Iterable[Outputs],
        actual: Iterable[Outputs],
    ) -> Differences:
        result, by_name = cls(), {method.name: method for method in methods}
        for call, wanted, got in zip(calls, expected, actual, strict=False):
            result._add_call(by_name[call.method], call, wanted, got)
        return result

    def _add_call(self, method: Method, call: BoundCall, expected: Outputs, actual: Outputs) -> None:
        actual = alignment.align(method, expected, actual, is_exact=not method.is_quantized)
        check_shapes(method, Sample(call.label, []), expected, actual)
        for index, (spec, wanted, got) in enumerate(zip(method.signature.outputs, expected, actual, strict=True)):
            if method.name == method.group.model.logits_method and index == 0:
                stats = compare(_centre(wanted, wanted), _centre(got, wanted), -1)
                self.logits += stats
                self.kl_sum += kl_divergence(wanted, got)
            else:
                stats = compare(wanted, got)
            self.outputs[method.name, spec.name] = self.outputs.get((method.name, spec.name), ErrorStats()) + stats
            self.worst = min(self.worst, (score(stats), f"{spec.name} of {method.name}, in {call.label}"))

    def add(self, other: Differences) -> None:
        for key, stats in other.outputs.items():
            self.outputs[key] = self.outputs.get(key, ErrorStats()) + stats
        self.logits += other.logits
        self.kl_sum += other.kl_sum
        self.worst = min(self.worst, other.worst)

    @property
    def kl(self) -> float | None:
        """Return the mean KL divergence per token, or None if there were no logits."""
        return self.kl_sum / self.logits.decisions if self.logits.decisions else None

    @property
    def judged(self) -> list[ErrorStats]:
        """Return the statistics that decide the verdict.

        If there are logits, other outputs matter only through them.
        """
        return [self.logits] if self.logits.decisions else [stats for stats in self.outputs.values() if stats.elements]

    @property
    def sqnr_db(self) -> float:
        return min((stats.sqnr_db for stats in self.judged), default=decibels(1, 0))

    @property
    def noise(self) -> float:
        """Return the error's power as a fraction of the signal's power."""
        return 10 ** (-self.sqnr_db / 10)
