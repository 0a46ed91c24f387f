"""A model together with the way from files to its inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import etx
from etx_plugin_hub.readers import files

BUILTIN = Path(__file__).parent / "builtin"

# The sizes of the model's first input after its batch axis: each a number, or the least, the most and the step.
Sizes = Sequence[int | Mapping[str, Any]]


@dataclass(frozen=True)
class Modality:
    """``read(file, label, context)`` yields a file's items; its notes call the file or its folder ``label``.

    ``encode(item, sizes)`` makes an item a batch of one, by input name. ``describe(sizes)`` is what an app must do
    likewise.
    """

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, str, etx.Context], Iterable[Any]]
    encode: Callable[[Any, Sizes], Mapping[str, Any]]
    builtin: Callable[[], Iterable[Any]]
    describe: Callable[[Sizes], Mapping[str, Any]]
    # Built-in items for passes to fit weights on, which verification does not see.
    calibration: Callable[[], Iterable[Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class HubModel(etx.Model):
    modality: Modality

    def samples(self, path: Path, inputs: Sequence[Mapping[str, Any]], context: etx.Context) -> Iterator[Any] | None:
        found = files.find(path, self.modality.name, self.modality.suffixes, context)
        if found is None:
            return None
        items = (item for file in found for item in self.modality.read(file, path.name or "the folder", context))
        return batches(self.modality, items, inputs)

    def source_for(self, inputs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """The preprocessing follows the program's sizes."""
        return {**self.source, "preprocessing": self.modality.describe(_batch_and_sizes(inputs)[1])}


@dataclass(frozen=True, kw_only=True)
class GeneratingModel(etx.Model):
    """``sequence(item)`` makes one of the ``items`` of a file, such as a text, a list of calls."""

    kind: str
    suffixes: tuple[str, ...]
    items: Callable[[Path, str, etx.Context], Iterable[Any]]
    sequence: Callable[[Any], Sequence[etx.Call]]
    condense: Callable[[Sequence[etx.Call]], Sequence[etx.Call]] = list

    def condensed(self, calls: Sequence[etx.Call]) -> Sequence[etx.Call]:
        return self.condense(calls)

    def samples(self, path: Path, inputs: Sequence[Mapping[str, Any]], context: etx.Context) -> Iterator[Any] | None:
        if (found := files.find(path, self.kind, self.suffixes, context)) is None:
            return None
        return (self.sequence(item) for file in found for item in self.items(file, path.name or "the folder", context))


def assemble(module: Any, modality: Modality, sizes: Sizes, source: Mapping[str, Any], **fields: Any) -> HubModel:
    example = dict(modality.encode(next(iter(modality.builtin())), sizes))
    builtin = functools.partial(_builtin, modality, modality.builtin)
    if modality.calibration:
        fields["builtin_calibration"] = functools.partial(_builtin, modality, modality.calibration)
    source = {**source, "preprocessing": modality.describe(sizes)}
    return HubModel(module.eval(), example, source=source, modality=modality, builtin_samples=builtin, **fields)


def _builtin(
    modality: Modality, items: Callable[[], Iterable[Any]], inputs: Sequence[Mapping[str, Any]]
) -> Iterator[Any]:
    return batches(modality, items(), inputs)


def batches(modality: Modality, items: Iterable[Any], inputs: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    """A short last batch is filled by repeating its items, so that none is dropped."""
    import torch

    count, sizes = _batch_and_sizes(inputs)
    encoded = (modality.encode(item, sizes) for item in items)
    while group := list(itertools.islice(encoded, count)):
        filled = list(itertools.islice(itertools.cycle(group), count))
        yield {name: torch.cat([item[name] for item in filled]) for name in group[0]}


def _batch_and_sizes(inputs: Sequence[Mapping[str, Any]]) -> tuple[int, Sizes]:
    batch, *sizes = inputs[0]["shape"]
    count = batch if isinstance(batch, int) else batch["min"]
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
