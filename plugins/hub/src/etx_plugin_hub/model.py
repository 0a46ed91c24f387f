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
    """``read(file)`` yields a file's items, and ``encode(item, sizes)`` makes one a batch of one, by input name."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path], Iterable[Any]]
    encode: Callable[[Any, Sizes], Mapping[str, Any]]
    builtin: Callable[[], Iterable[Any]]


@dataclass(frozen=True, kw_only=True)
class HubModel(etx.Model):
    modality: Modality

    def samples(self, path: Path, inputs: Sequence[Mapping[str, Any]], context: etx.Context) -> Iterator[Any] | None:
        found = files.find(path, self.modality.name, self.modality.suffixes, context)
        if found is None:
            return None
        return batches(self.modality, (item for file in found for item in self.modality.read(file)), inputs)


def assemble(module: Any, modality: Modality, sizes: Sizes, **fields: Any) -> HubModel:
    example = dict(modality.encode(next(iter(modality.builtin())), sizes))
    builtin = functools.partial(_builtin, modality)
    return HubModel(module.eval(), example, modality=modality, builtin_samples=builtin, **fields)


def _builtin(modality: Modality, inputs: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    return batches(modality, modality.builtin(), inputs)


def batches(modality: Modality, items: Iterable[Any], inputs: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
    """A short last batch is filled by repeating its items, so that none is dropped."""
    import torch

    batch, *sizes = inputs[0]["shape"]
    count = batch if isinstance(batch, int) else batch["min"]
    if count > 1:  # The items of a batch must have one shape.
        sizes = [size if isinstance(size, int) else size["max"] for size in sizes]
    encoded = (modality.encode(item, sizes) for item in items)
    while group := list(itertools.islice(encoded, count)):
        filled = list(itertools.islice(itertools.cycle(group), count))
        yield {name: torch.cat([item[name] for item in filled]) for name in group[0]}


def fitted(size: int | Mapping[str, Any], natural: int) -> int:
    """The size that an axis allows which is nearest to ``natural``, and not below it if there is a choice."""
    if isinstance(size, int):
        return size
    return next(
        (allowed for allowed in range(size["min"], size["max"], size["step"]) if allowed >= natural), size["max"]
    )
