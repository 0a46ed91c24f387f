"""Score a model that answers in one call, by turning each row of its outputs into what a metric takes."""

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
# Without labels, the reference boxes are those of the float model that have at least this fraction of its best score.
_REFERENCE_SCORE_SHARE = 0.5

# One row of the inputs or the outputs, by name.
_Row = dict[str, torch.Tensor]


class OutputScorer(Scores, Scorer):
    """A scorer that measures the user's metrics on the outputs of one method."""

    def __init__(self, method: Method, metrics: Sequence[Metric], context: Context) -> None:
        super().__init__(metrics)
        self._model, self._signature, self._context = method.model, method.signature, context
        self._method = method
        self._classes: Classes | None = None
        self._detections = detections_of(method)

    def add(self, sample: Sample, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> None:
        """Score each row of the sample. Rows that only pad the batch are left out."""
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
                    with _naming_the_sample(sample):
                        given = label if metric.needs_labels or metric.spec.takes in ("vectors", "boxes") else None
                        entries[key] = getattr(self, f"_entry_for_{metric.spec.takes}")(
                            metric, inputs, wanted, got, given
                        )
                self.record(metric, entries[key])

    def report(self, data: str) -> dict[str, Any]:
        return {"metrics": judge_metrics(self, data, [self._method], self._context)}

    def check(self, sample: Sample) -> None:
        """Check the sample's labels as ``add`` would, except for their shapes.

        One sample must already have been added.
        """
        for label in self._labels(sample):
            with _naming_the_sample(sample):
                if isinstance(label, Mapping) and any(metric.spec.takes == "boxes" for metric in self.metrics):
                    self._labelled_boxes(label)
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

    def _choose_output(self, metric: Metric, outputs: _Row, pattern: str) -> str:
        """Return the name of the first float output that matches ``pattern``, or else of the first float output."""
        names = [name for name, tensor in outputs.items() if tensor.is_floating_point() and tensor.dim()]
        if not names:
            raise _not_applicable(metric, "has no output of several floats")
        name = next((name for name in names if re.search(pattern, name, re.IGNORECASE)), names[0])
        if len(names) > 1:
            self._context.note(f"{metric.name} is of the output {name}.")
        return name

    def _unpadded_mask(self, name: str, inputs: _Row, count: int) -> torch.Tensor:
        """Return a mask of the positions in an output that are not padding."""
        mask = inputs.get(self._model.padding.get(name, ""))
        return (
            mask.flatten() != 0 if mask is not None and mask.numel() == count else torch.ones(count, dtype=torch.bool)
        )

    def _numbers(self, label: Any, count: int) -> torch.Tensor:
        self._classes = self._classes or Classes(self._model.class_names, count, self._context)
        return self._classes.numbers(label)

    def _entry_for_classes(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        name = self._choose_output(metric, wanted, "logit|prob|score")
        shape, count = wanted[name].shape, len(label) if isinstance(label, list) else 1
        count = label.numel() if isinstance(label, torch.Tensor) else count
        # The class dimension is usually the last, but in an image it is the first.
        axes = [axis for axis in ((0, -1) if len(shape) == 3 else (-1, 0)) if shape.numel() == count * shape[axis]]
        if max(shape) == 1:
            raise _not_applicable(metric, "gives one number, and not a score for each class")
        if not (axes := [axis for axis in axes if shape[axis] > 1]):
            raise UsageError(
                f"A row has {count} labels, which do not fit the output {name} of shape {list(shape)}.",
                "Give one class for each decision: its number or its name, and not a one-hot vector.",
                code="bad-labels",
            )
        numbers = self._numbers(label, shape[axes[0]])
        kept = self._unpadded_mask(name, inputs, count) & (numbers != _IGNORED)
        self.classes_seen.update(numbers[kept].tolist())
        first, second = (side[name].movedim(axes[0], -1).reshape(count, -1)[kept] for side in (wanted, got))
        return Entry(first, second, numbers[kept], int(kept.sum()))

    def _entry_for_text(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        if (decode := self._model.decode) is None:
            raise UsageError(
                f"{metric.name} compares texts, and this model gives none.",
                "Use -M task=speech-to-text or speech-ctc, or return etx.Model(..., decode=function) from the factory.",
                code="bad-metric",
            )
        with boundary("The model's decode failed", "Correct it.", UsageError, code="bad-model"):
            return text_entry(decode(_unwrap_single(wanted)), decode(_unwrap_single(got)), label)

    def _entry_for_tokens(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        name, tokens = self._choose_output(metric, wanted, "logit"), next(iter(inputs.values()), torch.tensor(0.0))
        shape = wanted[name].shape
        if tokens.is_floating_point() or shape[:-1] != tokens.shape or tokens.dim() != 1 or tokens.max() >= shape[-1]:
            raise _not_applicable(metric, "does not give the next token's logits at each position of its first input")
        real = self._unpadded_mask(name, inputs, len(tokens))
        kept = real[:-1] & real[1:]
        following = tokens[1:][kept].long()
        first, second = (log_probabilities(side[name][:-1][kept], following) for side in (wanted, got))
        return Entry(first, second, following, len(following))

    def _entry_for_vectors(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        name = self._choose_output(metric, wanted, "embed|pool")
        first, second = (
            side[name][self._unpadded_mask(name, inputs, len(side[name]))].flatten() for side in (wanted, got)
        )
        if isinstance(label, torch.Tensor) and label.is_floating_point() and label.shape == wanted[name].shape:
            self._context.note(f"{metric.name} is against the labels, which have the shape of {name}.")
            return Entry(first, second, label[self._unpadded_mask(name, inputs, len(label))].flatten())
        return Entry(first, second, first)

    def _entry_for_boxes(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        if not self._detections:
            raise _not_applicable(metric, "has no output named boxes, with four values a row")
        first, second = (self._detections[0].read(list(side.values())) for side in (wanted, got))
        if np.isnan(first.scores).any():
            raise _not_applicable(metric, "has no output with a score for each box")
        if label is not None:
            return Entry(first, second, self._labelled_boxes(label))
        self._context.note(f"There are no labelled boxes, so {metric.name} is against the float model's best ones.")
        kept = first.scores >= _REFERENCE_SCORE_SHARE * first.scores.max(initial=0)
        return Entry(first, second, Boxes(*(column[kept] for column in vars(first).values())))

    def _labelled_boxes(self, label: Any) -> Boxes:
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

    def _entry_for_outputs(self, metric: Metric, inputs: _Row, wanted: _Row, got: _Row, label: Any) -> Entry:
        if isinstance(label, str) and len(names := self._model.class_names) > 1:
            label = int(self._numbers(label, len(names)))
        elif isinstance(label, str) and not self._model.decode:
            label = _as_number(label)
        return Entry(_unwrap_single(wanted), _unwrap_single(got), label)


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")


def text_entry(of_float: Any, of_program: Any, label: Any) -> Entry:
    if not isinstance(label, str):
        raise UsageError(f"The label {label} is not a text.", "Give each sample's transcript.", code="bad-labels")
    if not (isinstance(of_float, str) and isinstance(of_program, str)):
        raise UsageError(f"The model's text is a {type(of_float).__name__}.", "Give a str.", code="bad-model")
    return Entry(of_float, of_program, label, max(len(label.split()), 1))


def _as_number(text: str) -> Any:
    """Return the number that a table's cell holds, or the text itself if it is not a number."""
    if re.fullmatch(r"[-+]?[0-9.]*,[0-9.,]+%?|[-+]?[0-9.]+ ?%", text):
        raise UsageError(
            f"The label {text} is a number with a comma or a percent sign.", "Write it as in 0.5.", code="bad-labels"
        )
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", text) else text


def _unwrap_single(outputs: _Row) -> Any:
    """Return the only output as a tensor, and several outputs as they are."""
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _not_applicable(metric: Metric, reason: str) -> UsageError:
    return UsageError(
        f"{metric.name} does not apply: the model {reason}.",
        "Choose another from `etx metrics`, or give a function of your own, as --metric file.py:function.",
        code="bad-metric",
    )


@contextlib.contextmanager
def _naming_the_sample(sample: Sample) -> Iterator[None]:
    """Add the sample's name to an error about its labels."""
    try:
        yield
    except UsageError as error:
        if error.code != "bad-labels":
            raise
        raise UsageError(f"In {sample.label}: {error.cause}", error.remedy, code=error.code) from None
