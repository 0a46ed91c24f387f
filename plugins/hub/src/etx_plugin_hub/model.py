"""A model together with the way from files to its inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import etx
from etx_plugin_hub.readers import imagenet

if TYPE_CHECKING:
    from etx_plugin_hub.readers.sources import Source

BUILTIN = Path(__file__).parent / "builtin"

# The sizes of the model's first input after its batch axis: each a number, or the least, the most and the step.
Sizes = Sequence[int | Mapping[str, Any]]


@dataclass(frozen=True)
class Modality:
    """``encode(item, sizes)`` makes one of the ``source``'s items a batch of one, by input name.

    ``describe(sizes)`` is what an app must do likewise.
    """

    source: Source
    encode: Callable[[Any, Sizes], Mapping[str, Any]]
    builtin: Callable[[], Iterable[Any]]
    describe: Callable[[Sizes], Mapping[str, Any]]
    # Built-in items for passes to fit weights on, which verification does not see.
    calibration: Callable[[], Iterable[Any]] | None = None
    finds_boxes: bool = False


@dataclass(frozen=True, kw_only=True)
class HubModel(etx.Model):
    modality: Modality
    label_column: str | None = None

    def samples(
        self, path: Path, inputs: Sequence[Mapping[str, Any]], context: etx.Context, scored_as: str | None = None
    ) -> Iterator[Any] | None:
        if (items := self.modality.source.items(path, context, scored_as, self.label_column)) is None:
            return None
        count, sizes = _batch_and_sizes(inputs)
        if scored_as == "text" and self.decode and len(sizes) == 1:
            from etx_plugin_hub.readers.sources import within

            items = within(items, largest(sizes[0]), "Make its input longer with --input or --dynamic.", context)

        def encode(item: Any, label: Any) -> tuple[Mapping[str, Any], Any]:
            if isinstance(label, dict):  # Boxes, which follow the image as it is stretched.
                height, width = self.modality.describe(sizes)["size"] if self.modality.finds_boxes else item.size[::-1]
                scales = [width / item.width, height / item.height] * 2
                scaled = [[value * scale for value, scale in zip(box, scales, strict=True)] for box in label["boxes"]]
                return self.modality.encode(item, sizes), label | {"boxes": scaled}
            return self.modality.encode(item, sizes), imagenet.class_of(label, self.class_names)

        return joined(itertools.starmap(encode, items), count, scored_as is not None)

    def source_for(self, inputs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """The preprocessing follows the program's sizes."""
        return {**self.source, "preprocessing": self.modality.describe(_batch_and_sizes(inputs)[1])}


@dataclass(frozen=True, kw_only=True)
class GeneratingModel(etx.Model):
    """``sequence(item)`` makes one of the ``items`` of a file, such as a text, a list of calls.

    For a metric, ``each_token(item, label)`` makes it calls that score every token, and ``generate(item, call)`` text.
    """

    items: Source
    each_token: Callable[[Any, Any], etx.Labelled]
    generate: Callable[[Any, Any], str] | None = None
    label_column: str | None = None
    # The most values of a recording that the encoder takes at once.
    window: int | None = None
    sequence: Callable[[Any], Sequence[etx.Call]]
    condense: Callable[[Sequence[etx.Call]], Sequence[etx.Call]] = list

    def condensed(self, calls: Sequence[etx.Call]) -> Sequence[etx.Call]:
        return self.condense(calls)

    def samples(
        self, path: Path, inputs: Sequence[Mapping[str, Any]], context: etx.Context, scored_as: str | None = None
    ) -> Iterator[Any] | None:
        if scored_as == "text" and self.generate is None:
            raise etx.UsageError(
                "The metric compares texts, and a text has no one right continuation.",
                "Use --metric perplexity.",
                code="bad-metric",
            )
        # A decoder that has an encoder is scored on the right text.
        needs = "text" if scored_as == "tokens" and self.generate else scored_as
        if (items := self.items.items(path, context, needs, self.label_column)) is None:
            return None
        if scored_as == "tokens":
            if self.window is not None:
                from etx_plugin_hub.readers.sources import within

                items = within(items, self.window, "--metric wer takes any length.", context)
            return itertools.starmap(self.each_token, items)
        if scored_as == "text" and (generate := self.generate):
            return (etx.Labelled([], label, generate=functools.partial(generate, item)) for item, label in items)
        return (self.sequence(item) for item, _ in items)


def assemble(module: Any, modality: Modality, sizes: Sizes, source: Mapping[str, Any], **fields: Any) -> HubModel:
    example = dict(modality.encode(next(iter(modality.builtin())), sizes))
    builtin = functools.partial(_builtin, modality, modality.builtin)
    if modality.calibration:
        fields["builtin_calibration"] = functools.partial(_builtin, modality, modality.calibration)
    source = {**source, "preprocessing": modality.describe(sizes)}
    fields["class_names"] = source.get("labels") or ()
    return HubModel(module.eval(), example, source=source, modality=modality, builtin_samples=builtin, **fields)


def _builtin(
    modality: Modality, items: Callable[[], Iterable[Any]], inputs: Sequence[Mapping[str, Any]]
) -> Iterator[Any]:
    count, sizes = _batch_and_sizes(inputs)
    # A metric may be measured on these, and must not count the rows that fill a batch.
    return joined(((modality.encode(item, sizes), None) for item in items()), count, is_scored=count > 1)


def joined(encoded: Iterator[tuple[Mapping[str, Any], Any]], count: int, is_scored: bool = False) -> Iterator[Any]:
    """Of batches of one, with their labels. A short last batch is filled by repeating, so that no item is dropped.

    If it is to be scored the core fills it, and so knows which rows count.
    """
    import torch

    while group := list(itertools.islice(encoded, count)):
        rows, labels = zip(*(group if is_scored else itertools.islice(itertools.cycle(group), count)), strict=True)
        batch = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        yield etx.Labelled(batch, labels) if is_scored else batch


def batch_size(inputs: Sequence[Mapping[str, Any]]) -> int:
    batch = inputs[0]["shape"][0]
    return batch if isinstance(batch, int) else batch["min"]


def _batch_and_sizes(inputs: Sequence[Mapping[str, Any]]) -> tuple[int, Sizes]:
    count, sizes = batch_size(inputs), inputs[0]["shape"][1:]
    return count, list(map(largest, sizes)) if count > 1 else sizes  # The items of a batch must have one shape.


def largest(size: int | Mapping[str, Any]) -> int:
    return size if isinstance(size, int) else size["max"]


def fitted(size: int | Mapping[str, Any], natural: int) -> int:
    """The size that an axis allows which is nearest to ``natural``, and not below it if there is a choice."""
    if isinstance(size, int):
        return size
    return next(
        (allowed for allowed in range(size["min"], size["max"], size["step"]) if allowed >= natural), size["max"]
    )
