"""The arithmetic of comparing sequences of outputs, among which may be logits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from etx.data.samples import Sample
from etx.data.sequences import BoundCall, Outputs
from etx.job.method import Method
from etx.spec.decibels import decibels
from etx.verification import alignment
from etx.verification.error_stats import ErrorStats, compare
from etx.verification.measure import check_shapes, score

# What NaN scores: strict JSON has no infinity.
MOST_KL = 1e6


def kl_divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """In nats, from the model's distribution to the program's, summed over the rows."""
    wanted, got = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    total = float(torch.where(wanted.isneginf(), 0, wanted.exp() * (wanted - got)).sum())
    return min(max(total, 0), MOST_KL) if math.isfinite(total) else MOST_KL


def _centred(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """An offset changes no probability, and as signal it would hide errors. Tokens that are ruled out do not count."""
    likely = expected > expected.amax(-1, keepdim=True) - 1000
    return logits - torch.where(likely, logits, 0).sum(-1, keepdim=True) / likely.sum(-1, keepdim=True)


@dataclass
class Differences:
    """By method and output. ``worst`` is the lowest score of any one call, with where that was."""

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
                stats = compare(_centred(wanted, wanted), _centred(got, wanted), -1)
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
        """For one token."""
        return self.kl_sum / self.logits.decisions if self.logits.decisions else None

    @property
    def judged(self) -> list[ErrorStats]:
        """Where there are logits, any other output matters only through them."""
        return [self.logits] if self.logits.decisions else [stats for stats in self.outputs.values() if stats.elements]

    @property
    def sqnr_db(self) -> float:
        return min((stats.sqnr_db for stats in self.judged), default=decibels(1, 0))

    @property
    def noise(self) -> float:
        """As a share of the signal's power."""
        return 10 ** (-self.sqnr_db / 10)
