"""Score a generating model, on the text that it really produces or on each token of a given text."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from etx.data.sequences import BoundCall, CallSequence, Outputs
from etx.errors import UsageError, boundary
from etx.job.group import MethodGroup
from etx.job.selection import Selection
from etx.spec.metrics import Kind
from etx.verification.verify import Verification
from etx_builtins.generation import offload
from etx_builtins.generation.eager_methods import EagerMethods, expected_outputs
from etx_builtins.generation.samples import EMULATED_SEQUENCES, LabelledSequence
from etx_builtins.metrics.budgets import judge_metrics
from etx_builtins.metrics.entries import LABEL_FORMS, Entry
from etx_builtins.metrics.outputs import log_probabilities, text_entry
from etx_builtins.metrics.resolve import Metric
from etx_builtins.metrics.scores import Scores

# A function that makes a sequence's calls, starting from the state that earlier calls left.
Play = Callable[[CallSequence], Iterable[Outputs]]
# The logits of all calls of a long text would take gigabytes.
_CALLS_AT_A_TIME = 64


def kind_of(metric: Metric) -> Kind:
    """Return whether the metric is measured on tokens or on text. A user's own function receives texts."""
    if metric.spec.takes in ("classes", "vectors"):
        raise UsageError(
            f"{metric.name} does not apply to a model that generates.",
            "Use perplexity or wer, or a function of the texts that are produced and the right ones.",
            code="bad-metric",
        )
    return "tokens" if metric.spec.takes == "tokens" else "text"


def verify(job: Verification) -> dict[str, Any]:
    """Measure the user's metrics on a program that generates, and hold them to their budgets."""

    def samples(kind: Kind) -> Iterable[LabelledSequence]:
        selection = Selection(job.samples.request, job.context, kind)
        return selection.whole_for_verification(job.methods[0], EMULATED_SEQUENCES)[1]

    with offload.evicting(job.context):
        scores = _score(job.methods[0].group, job.floors.metrics, samples, job.load_all(), job.recorder.progress)
    return {"metrics": judge_metrics(scores, job.section["data"], job.methods, job.context)}


def _score(
    group: MethodGroup,
    metrics: Sequence[Metric],
    samples: Callable[[Kind], Iterable[LabelledSequence]],
    play: Play,
    progress: Callable[[str], None],
) -> Scores:
    scores, floats = Scores(metrics), EagerMethods(group, group.references)
    for kind in dict.fromkeys(map(kind_of, metrics)):
        own = [metric for metric in metrics if kind_of(metric) == kind]
        for number, sequence in enumerate(samples(kind), 1):
            progress(f"Measuring {own[0].name}, sample {number}")
            check(group, own[0], sequence)
            entry = (
                _score_tokens(group, sequence, play) if kind == "tokens" else _score_text(group, sequence, play, floats)
            )
            for metric in own:
                scores.record(metric, entry)
    return scores


def check(group: MethodGroup, metric: Metric, sequence: LabelledSequence) -> None:
    """Refuse a sample that the metric cannot be measured on, without running it."""
    if kind_of(metric) == "tokens":
        _right_tokens(group, sequence)
    elif sequence.generate is None:
        raise UsageError(
            f"{metric.name} compares texts, and {sequence.label} has no way to produce one.",
            "Give recordings with transcripts to a speech-to-text model, or a table with a label column to a "
            "text2text-generation one. In Python, give etx.Labelled(calls, text, generate=function).",
            code="no-labels",
        )
    elif not isinstance(sequence.targets, str):
        raise UsageError(f"{metric.name} needs labels, and {sequence.label} has none.", LABEL_FORMS, code="no-labels")


def _score_text(group: MethodGroup, sequence: LabelledSequence, play: Play, floats: EagerMethods) -> Entry:
    """Generate a text with the float model and with the program, and return both with the label."""

    def call(play: Play, method: str, inputs: Sequence[Any]) -> Outputs:
        bound = BoundCall(sequence.label, method, group.signatures[method].check(inputs))
        return next(iter(play(CallSequence(sequence.label, [bound]))))

    assert sequence.generate is not None
    sides: tuple[Play, Play] = (lambda one: one.play(floats.checked), play)
    with boundary(f"No text could be generated for {sequence.label}", "Correct it.", UsageError, code="bad-samples"):
        of_float, of_program = (sequence.generate(functools.partial(call, side)) for side in sides)
    return text_entry(of_float, of_program, sequence.targets)


def _score_tokens(group: MethodGroup, sequence: LabelledSequence, play: Play) -> Entry:
    """Return the log-probabilities that the float model and the program assign to the right tokens."""
    right = _right_tokens(group, sequence)

    def scored(results: Iterable[Outputs]) -> torch.Tensor:
        found = [
            log_probabilities(outputs[0].reshape(-1, outputs[0].shape[-1])[-1:], torch.tensor([right[number]]))
            for number, outputs in enumerate(results)
            if number in right
        ]
        return torch.cat(found) if found else torch.zeros(0)

    tokens = torch.tensor(list(right.values()))
    with boundary(
        f"The tokens of {sequence.label} do not fit the logits", "Correct them.", UsageError, code="bad-labels"
    ):
        of_float = scored(expected_outputs(group, sequence))
    return Entry(of_float, scored(_play_in_batches(sequence, play)), tokens, len(right))


def _right_tokens(group: MethodGroup, sequence: LabelledSequence) -> dict[int, int]:
    """Return the right token for each call that returns logits, keyed by the call's number.

    Without labels, the right token is the first input token of the next such call.
    """
    numbers = [number for number, call in enumerate(sequence.calls) if call.method == group.model.logits_method]
    if sequence.targets is not None and not isinstance(sequence.targets, str):
        if len(sequence.targets) != len(numbers):
            raise UsageError(
                f"{sequence.label} has {len(sequence.targets)} labels for {len(numbers)} calls that give logits.",
                "Give each its right token, or None.",
                code="bad-labels",
            )
        return {n: int(token) for n, token in zip(numbers, sequence.targets, strict=True) if token is not None}
    right = {}
    for number, following in itertools.pairwise(numbers):
        tokens = next(iter(sequence.calls[following].inputs), None)
        if not isinstance(tokens, torch.Tensor) or tokens.is_floating_point():
            raise UsageError(
                f"The first input of {sequence.calls[following].label} is not tokens.",
                "Give the sample as etx.Labelled(calls, tokens), with the right token for each call that gives logits.",
                code="no-labels",
            )
        right[number] = int(tokens.flatten()[0])
    return right


def _play_in_batches(sequence: LabelledSequence, play: Play) -> Iterator[Outputs]:
    """Make the calls in batches, unless a call takes the output of an earlier one."""
    is_linked = any(isinstance(item, int) for call in sequence.calls for item in call.inputs)
    step = len(sequence.calls) if is_linked else _CALLS_AT_A_TIME
    for start in range(0, len(sequence.calls), step):
        yield from play(CallSequence(sequence.label, sequence.calls[start : start + step]))
