"""Score a model that answers in one call: turn each row of its outputs into what a metric takes."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from etx.data import labels as row_labels
from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.job.method import Method
from etx.spec.context import Context
from etx.spec.extensions import Scorer
from etx.spec.metrics import Boxes
from etx_builtins.metrics.budgets import judge_metrics
from etx_builtins.metrics.classes import Classes
from etx_builtins.metrics.entries import LABEL_FORMS, Entry
from etx_builtins.metrics.resolve import Metric
from etx_builtins.metrics.scores import Scores
from etx_builtins.models.detections import detections_of

_IGNORED = -100
# With no labels, the float model's boxes that have this share of its best score are the right ones.
_SURE = 0.5

# One row of the inputs or the outputs, by name.
_Row = dict[str, torch.Tensor]


class OutputScorer(Scores, Scorer):
    def __init__(self, method: Method, metrics: Sequence[Metric], context: Context) -> None:
        super().__init__(metrics)
        self._model, self._signature, self._context = method.model, method.signature, context
        self._method = method
        self._classes: Classes | None = None
        self._detections = detections_of(method)

    def add(self, sample: Sample, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> None:
        """Rows that only fill the batch are left out."""
        batch = row_labels.rows_in(sample.tensors, self._signature)
        columns = [
            (self._signature.inputs, sample.tensors),
            *((self._signature.outputs, o) for o in (expected, actual)),
        ]
        for row, label in enumerate(self._labels(sample)):
            inputs, wanted, got = (self._row(specs, tensors, row, batch) for specs, tensors in columns)
            entries: dict[Any, Entry] = {}
            for metric in self.metrics:
                if (key := (metric.spec.takes, metric.needs_labels)) not in entries:
                    with _located(sample):
                        given = label if metric.needs_labels or metric.spec.takes in ("vectors", "boxes") else None
                        entries[key] = getattr(self, f"_of_{metric.spec.takes}")(metric, inputs, wanted, got, given)
                self.record(metric, entries[key])

    def report(self, data: str) -> dict[str, Any]:
        return {"metrics": judge_metrics(self, data, [self._method], self._context)}

    def check(self, sample: Sample) -> None:
        """Refuse its labels as ``add`` would, but for their shapes. One sample must have been added."""
        for label in self._labels(sample):
            with _located(sample):
                if isinstance(label, Mapping) and any(metric.spec.takes == "boxes" for metric in self.metrics):
                    self._right_boxes(label)
                elif self._classes:
                    self._classes.numbers(label)

    def _labels(self, sample: Sample) -> Sequence[Any]:
        found = sample.targets or [None] * row_labels.rows_in(sample.tensors, self._signature)
        needy = [metric.name for metric in self.metrics if metric.needs_labels]
        if needy and any(label is None for label in found):
            raise UsageError(f"{needy[0]} needs labels, and {sample.label} has none.", LABEL_FORMS, code="no-labels")
        return found

    def _row(self, specs: Sequence[Any], tensors: Sequence[torch.Tensor], row: int, batch: int) -> _Row:
        is_split = row_labels.has_batch(self._signature)
        parts = (tensor[row] if is_split and tensor.shape[:1] == (batch,) else tensor for tensor in tensors)
        return {
            spec.name: part.detach().float() if part.dtype in (torch.float16, torch.bfloat16) else part.detach()
            for spec, part in zip(specs, parts, strict=True)
        }

    def _chosen(self, metric: Metric, outputs: _Row, pattern: str) -> str:
        """The float output whose name has ``pattern``, or else the first."""
        names = [name for name, tensor in outputs.items() if tensor.is_floating_point() and tensor.dim()]
        if not names:
            raise _unfit(metric, "has no output of several floats")
        name = next((name for name in names if re.search(pattern, name, re.IGNORECASE)), names[0])
        if len(names) > 1:
            self._context.note(f"{metric.name} is of the output {name}.")
        return name

    def _real(self, name: str, inputs: _Row, count: int) -> torch.Tensor:
        """Which of an output's positions are not padding."""
        mask = inputs.get(self._model.padding.get(name, ""))
        return (
            mask.flatten() != 0 if mask is not None and mask.numel() == count else torch.ones(count, dtype=torch.bool)
        )

    def _numbers(self, label: Any, count: int) -> torch.Tensor:
        self._classes = self._classes or Classes(self._model.class_names, count, self._context)
        return self._classes.numbers(label)

    def _of_classes(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        name = self._chosen(metric, wanted, "logit|prob|score")
        shape, count = wanted[name].shape, len(label) if isinstance(label, list) else 1
        count = label.numel() if isinstance(label, torch.Tensor) else count
        # The classes come last, but in images first.
        axes = [axis for axis in ((0, -1) if len(shape) == 3 else (-1, 0)) if shape.numel() == count * shape[axis]]
        if max(shape) == 1:
            raise _unfit(metric, "gives one number, and not a score for each class")
        if not (axes := [axis for axis in axes if shape[axis] > 1]):
            raise UsageError(
                f"A row has {count} labels, which do not fit the output {name} of shape {list(shape)}.",
                "Give one class for each decision: its number or its name, and not a one-hot vector.",
                code="bad-labels",
            )
        numbers = self._numbers(label, shape[axes[0]])
        kept = self._real(name, inputs, count) & (numbers != _IGNORED)
        self.classes_seen.update(numbers[kept].tolist())
        first, second = (side[name].movedim(axes[0], -1).reshape(count, -1)[kept] for side in (wanted, got))
        return Entry(first, second, numbers[kept], int(kept.sum()))

    def _of_text(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        if (decode := self._model.decode) is None:
            raise UsageError(
                f"{metric.name} compares texts, and this model gives none.",
                "Use -M task=speech-to-text or speech-ctc, or return etx.Model(..., decode=function) from the factory.",
                code="bad-metric",
            )
        with boundary("The model's decode failed", "Correct it.", UsageError, code="bad-model"):
            return text_entry(decode(_alone(wanted)), decode(_alone(got)), label)

    def _of_tokens(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        name, tokens = self._chosen(metric, wanted, "logit"), next(iter(inputs.values()), torch.tensor(0.0))
        shape = wanted[name].shape
        if tokens.is_floating_point() or shape[:-1] != tokens.shape or tokens.dim() != 1 or tokens.max() >= shape[-1]:
            raise _unfit(metric, "does not give the next token's logits at each position of its first input")
        real = self._real(name, inputs, len(tokens))
        kept = real[:-1] & real[1:]
        following = tokens[1:][kept].long()
        first, second = (log_probabilities(side[name][:-1][kept], following) for side in (wanted, got))
        return Entry(first, second, following, len(following))

    def _of_vectors(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        name = self._chosen(metric, wanted, "embed|pool")
        first, second = (side[name][self._real(name, inputs, len(side[name]))].flatten() for side in (wanted, got))
        if isinstance(label, torch.Tensor) and label.is_floating_point() and label.shape == wanted[name].shape:
            self._context.note(f"{metric.name} is against the labels, which have the shape of {name}.")
            return Entry(first, second, label[self._real(name, inputs, len(label))].flatten())
        return Entry(first, second, first)

    def _of_boxes(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        if not self._detections:
            raise _unfit(metric, "has no output named boxes, with four values a row")
        first, second = (self._detections[0].read(list(side.values())) for side in (wanted, got))
        if np.isnan(first.scores).any():
            raise _unfit(metric, "has no output with a score for each box")
        if label is not None:
            return Entry(first, second, self._right_boxes(label))
        self._context.note(f"There are no labelled boxes, so {metric.name} is against the float model's best ones.")
        kept = first.scores >= _SURE * first.scores.max(initial=0)
        return Entry(first, second, Boxes(*(column[kept] for column in vars(first).values())))

    def _right_boxes(self, label: Any) -> Boxes:
        remedy = 'Give {"boxes": [[left, top, right, bottom], ...], "labels": [...]} for each image.'
        with boundary("The label is not an image's boxes", remedy, UsageError, code="bad-labels"):
            boxes, names = np.asarray(label["boxes"], np.float64), np.asarray(label["labels"], object).tolist()
            boxes = boxes.reshape(len(names), 4)
            is_crowd = np.asarray(label.get("iscrowd", [0] * len(names)), bool).reshape(len(names))
        if not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
            raise UsageError("A box ends before it starts, or is not finite.", remedy, code="bad-labels")
        count = len(self._model.class_names) or sys.maxsize
        numbers = np.array([int(self._numbers(name, count)) for name in names], np.int64)
        return Boxes(boxes, numbers, np.ones(len(names)), is_crowd)

    def _of_outputs(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        if isinstance(label, str) and len(names := self._model.class_names) > 1:
            label = int(self._numbers(label, len(names)))
        elif isinstance(label, str) and not self._model.decode:
            label = _as_number(label)
        return Entry(_alone(wanted), _alone(got), label)


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")


def text_entry(of_float: Any, of_program: Any, label: Any) -> Entry:
    if not isinstance(label, str):
        raise UsageError(f"The label {label} is not a text.", "Give each sample's transcript.", code="bad-labels")
    if not (isinstance(of_float, str) and isinstance(of_program, str)):
        raise UsageError(f"The model's text is a {type(of_float).__name__}.", "Give a str.", code="bad-model")
    return Entry(of_float, of_program, label, max(len(label.split()), 1))


def _as_number(text: str) -> Any:
    """A cell of a table, where it holds one."""
    if re.fullmatch(r"[-+]?[0-9.]*,[0-9.,]+%?|[-+]?[0-9.]+ ?%", text):
        raise UsageError(
            f"The label {text} is a number with a comma or a percent sign.", "Write it as in 0.5.", code="bad-labels"
        )
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", text) else text


def _alone(outputs: _Row) -> Any:
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _unfit(metric: Metric, reason: str) -> UsageError:
    return UsageError(
        f"{metric.name} does not apply: the model {reason}.",
        "Choose another from `etx metrics`, or give a function of your own, as --metric file.py:function.",
        code="bad-metric",
    )


@contextlib.contextmanager
def _located(sample: Sample) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if error.code != "bad-labels":
            raise
        raise UsageError(f"In {sample.label}: {error.cause}", error.remedy, code=error.code) from None
