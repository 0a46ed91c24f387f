"""These records describe metrics and the samples that they are measured on. None of them needs torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from etx.spec.records import _check_name

# The kind of data that a metric compares. ``MetricSpec`` describes each kind.
Kind = Literal["classes", "text", "tokens", "vectors", "outputs", "boxes"]
# A function that calls a method of a program or of its float model by name. Its inputs and outputs are flat.
Caller = Callable[[str, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class MetricSpec:
    """The declaration of a metric. ``takes`` decides which predictions and labels ``compute_metric`` receives.

    - ``classes``: scores shaped [decisions, classes], and the correct class of each decision.
    - ``text``: the texts that were produced, and the correct texts.
    - ``tokens``: the log-probability that the model gave to each next token, and those tokens.
    - ``vectors``: an output shaped [samples, values], and the float model's output or labels of that shape.
    - ``outputs``: the model's outputs with samples along the first axis, and the labels as the user gave them.
    - ``boxes``: the ``Boxes`` found in each image, and the labelled boxes or else those of the float model.

    Set ``is_share`` if the metric is the fraction of right or wrong answers, from 0 to 1. Set ``is_mean`` if it is the
    mean of its values on single samples, which makes its confidence interval much quicker to compute.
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
    """The boxes of one image, as NumPy arrays with one row per box. A row of ``boxes`` is left, top, right, bottom."""

    boxes: Any
    labels: Any
    scores: Any
    is_crowd: Any


@dataclass(frozen=True, eq=False)
class Labelled:
    """A sample together with its correct answers.

    - ``inputs`` is the sample as it would be given without labels. Its batch may be shorter than the program's.
    - ``labels`` has one entry per row of the batch: a class's name or number, a text, an array, or a dict of ``boxes``
      and ``labels``. For a list of ``Call``, it is the correct text, or each logits output's correct token or None.
    - ``generate(call)`` returns the text that is produced from a list of ``Call``. Its argument
      ``call(method, inputs)`` runs a method and returns the outputs.
    """

    inputs: Any
    labels: Any = None
    _: KW_ONLY
    generate: Callable[[Caller], str] | None = None
