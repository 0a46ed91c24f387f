"""Images, text and audio for a model of the user's own, which brings its ``preprocess``."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import torch

import etx
from etx_plugin_hub.model import batch_size, joined
from etx_plugin_hub.models import settings
from etx_plugin_hub.readers import audio, files, images, sources, text
from etx_plugin_hub.readers.columns import Wanted


class Settings(etx.Options):
    sampling_rate: int | None = pydantic.Field(None, ge=1, le=768_000)
    text_column: str | None = None
    label_column: str | None = None


def samples(
    model: etx.Model, path: Path, inputs: Sequence[Mapping[str, Any]], context: etx.Context, scored_as: str | None
) -> Iterator[Any] | None:
    chosen = settings.parse(Settings, model.reader_options)
    source = _source(path, chosen)
    if (items := source.items(path, context, scored_as, chosen.label_column)) is None:
        return None
    assert model.preprocess is not None
    made = ((model.preprocess(*item if source.wanted else [item]), label) for item, label in items)
    if model.logits_method:
        return itertools.starmap(_with_label, made)
    return _batches(((_by_name(sample, inputs), label) for sample, label in made), inputs, scored_as is not None)


def _with_label(calls: Any, label: str | None) -> etx.Labelled:
    sample = calls if isinstance(calls, etx.Labelled) else etx.Labelled(calls)
    return sample if label is None else dataclasses.replace(sample, labels=label)


def _source(path: Path, chosen: Settings) -> sources.Source:
    """A model with a sampling rate takes audio. Otherwise most of the files decide, and a tie is not for text."""
    if chosen.sampling_rate:
        return sources.of_audio(chosen.sampling_rate)
    suffixes = [file.suffix.lower() for file in (files.visible(path) if path.is_dir() else [path])]
    pictures, sounds, texts = (sum(map(kind.SUFFIXES.count, suffixes)) for kind in (images, audio, text))
    if sounds > pictures and 2 * sounds >= texts:
        raise etx.UsageError(
            f"{path} holds audio, and the model does not say which rate it takes.",
            'Add -M sampling_rate=16000, or give the etx.Model reader_options={"sampling_rate": 16000}.',
            code="bad-option",
        )
    if pictures and 2 * pictures >= texts:
        return sources.Source("images", images.SUFFIXES, lambda file, *_: images.read(file))
    if not texts and not any(suffix in files.ARRAYS for suffix in suffixes):
        raise etx.UsageError(f"{path} has no images, text or audio.", "Check the path.", code="bad-samples")
    return sources.of_texts(Wanted(settings.columns(chosen.text_column)))


def _by_name(sample: Any, inputs: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Each with a batch axis. A tokenizer may give more than the model takes."""
    names = [spec["name"] for spec in inputs]
    if not isinstance(sample, Mapping):
        values = sample if isinstance(sample, tuple) else (sample,)
        sample = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
    if any(sample.get(name) is None for name in names):
        raise etx.UsageError(
            f"The model's preprocess must give {', '.join(names)}.",
            "Return a tensor for each input: alone, in a tuple, or in a dict by name.",
            code="bad-samples",
        )
    tensors = ((spec, torch.as_tensor(sample[spec["name"]])) for spec in inputs)
    return {spec["name"]: x[None] if x.dim() == len(spec["shape"]) - 1 else x for spec, x in tensors}


def _batches(
    encoded: Iterator[tuple[dict[str, torch.Tensor], Any]], inputs: Sequence[Mapping[str, Any]], is_scored: bool
) -> Iterator[Any]:
    for first in itertools.islice(encoded, 1):
        every = itertools.chain([first], encoded)
        if all(tensor.shape[:1] == (1,) for tensor in first[0].values()):
            yield from joined(every, batch_size(inputs), is_scored)
        else:  # The model has no batch axis.
            yield from itertools.starmap(etx.Labelled, every)
