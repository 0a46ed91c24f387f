"""The records of metrics, and of the samples that they are measured on. None of them needs torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from etx.spec.records import _check_name

# What a metric compares: see ``MetricSpec``.
Kind = Literal["classes", "text", "tokens", "vectors", "outputs", "boxes"]
# Calls a method of a program, or of its float model, by name: flat inputs in, flat outputs out.
Caller = Callable[[str, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class MetricSpec:
    """A metric as it is listed. ``takes`` says what ``compute_metric`` gets as predictions and as labels.

    - ``classes``: scores shaped [decisions, classes], and each decision's right class.
    - ``text``: the texts that were produced, and the right ones.
    - ``tokens``: the log-probability that each next token was given, and those tokens.
    - ``vectors``: an output as [samples, values], and the float model's, or labels of that shape.
    - ``outputs``: the model's outputs with a first axis of samples, and the labels as they were given.
    - ``boxes``: the ``Boxes`` that were found in each image, and the right ones or else the float model's.

    ``is_share`` says that it counts right or wrong answers, from 0 to 1. ``is_mean`` says that it is the mean of what
    it gives for each sample alone, which makes its interval much quicker to find.
    """

    name: str
    summary: str
    takes: Kind = "outputs"
    _: KW_ONLY
    higher_is_better: bool = True
    is_share: bool = False
    is_mean: bool = False

    def __post_init__(self) -> None:
        _check_name(self.name)
        if self.takes not in get_args(Kind):
            raise ValueError(f"{self.name} takes {self.takes!r}, not one of {', '.join(get_args(Kind))}")


@dataclass(frozen=True, eq=False)
class Boxes:
    """Those of one image, as NumPy arrays with a row for each. ``boxes`` are left, top, right and bottom."""

    boxes: Any
    labels: Any
    scores: Any
    is_crowd: Any


@dataclass(frozen=True, eq=False)
class Labelled:
    """A sample with its right answers. ``inputs`` are the sample as it would be without them.

    ``labels`` has one entry for each row of the batch: a class's name or number, a text, an array, or a dict of
    ``boxes`` and ``labels``. A batch may be shorter than the program's.

    For a list of ``Call``, it is the right text, or else each logits' right token or None;
    ``generate(call)`` then gives the text that is produced, where ``call(method, inputs)`` gives a method's outputs.
    """

    inputs: Any
    labels: Any = None
    _: KW_ONLY
    generate: Callable[[Caller], str] | None = None
