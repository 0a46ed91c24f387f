"""Turn what the user gave as samples into a stream of checked inputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from etx.data import labels
from etx.errors import UsageError, boundary
from etx.program.signature import Axis, Signature, TensorSpec, resized
from etx.registry import discovery
from etx.registry.active import ActivePlugins
from etx.spec.context import Context
from etx.spec.metrics import Kind, Labelled
from etx.spec.records import Model


@dataclass(frozen=True)
class Sample:
    """The flat inputs of one call. ``label`` is how an error message refers to the sample."""

    label: str
    tensors: list[torch.Tensor]
    # The values of the shared buffers, as other methods have left them.
    state: Mapping[str, torch.Tensor] = field(default_factory=dict, kw_only=True)
    # The label of each row, or None for an unlabelled row. Rows that only fill up the batch have no entry.
    targets: Sequence[Any] | None = field(default=None, kw_only=True)


def split_call(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split an example or a sample into positional and keyword arguments."""
    if isinstance(value, Mapping):
        return (), dict(value)
    return (tuple(value), {}) if isinstance(value, tuple | list) else ((value,), {})


def check_source(role: str, source: Any) -> None:
    """Raise ``UsageError`` if ``source`` cannot be a source of samples. This runs before any slow step."""
    if isinstance(source, str | os.PathLike):
        if not Path(source).exists():
            raise UsageError(f"The {role} samples {source} do not exist.", "Check the path.", code="missing-file")
    elif isinstance(source, Mapping | torch.Tensor | np.ndarray) or not hasattr(source, "__iter__"):
        if source is not None and not isinstance(source, torch.utils.data.Dataset):
            raise UsageError(
                f"The {role} samples are a {type(source).__name__}.",
                "Give a path, or an iterable in which each sample is a tuple or a dict of keyword arguments.",
                code="bad-samples",
            )


def stream(
    role: str, source: Any, signature: Signature, model: Model, context: Context, scored_as: Kind | None = None
) -> Iterator[Sample]:
    """Yield the samples of ``source``, one at a time. Raise if there is none, or if one does not fit ``signature``."""
    found = False
    if is_path := isinstance(source, str | os.PathLike):
        # The built-in reader takes arrays, and asks the other plugins about the rest.
        arguments = _reader_arguments(Path(source), model, signature, context, scored_as)
        every = ActivePlugins().first_answer("load_samples", **arguments)
    else:
        every = bind_each(role, source, signature)
    for read in every:
        found = True
        yield _check_sample(replace(read, label=f"{role} {read.label}"), signature)
    if not found:
        names = ", ".join(spec.name for spec in signature.inputs)
        where = f" in {source}" if is_path else ""
        raise UsageError(
            f"The {role} data{where} is empty: it has no sample of input {names}.",
            "Give at least one.",
            code="bad-samples",
        )


def as_samples(calls: Iterable[Any], signature: Signature) -> Iterator[Sample]:
    """Check the inputs that a plugin has given, and yield them as samples. Each is a ``Sample`` or like an example."""
    for number, call in enumerate(calls):
        if not isinstance(call, Sample):
            bound = next(bind_each("plugin's", [call], signature))
            call = _check_sample(replace(bound, label=f"input {number} from a plugin"), signature)
        yield call


def _check_sample(sample: Sample, signature: Signature) -> Sample:
    try:
        converted = [_cast_width(tensor, spec) for tensor, spec in zip(sample.tensors, signature.inputs, strict=True)]
        return replace(sample, tensors=signature.check(converted))
    except UsageError as error:
        raise located(sample.label, error) from None


def located(label: str, error: UsageError) -> UsageError:
    """Return ``error`` again, with the label of the sample in front of its cause."""
    code = error.code if error.code in ("over-limit", "bad-labels") else "bad-samples"
    return UsageError(f"In {label}: {error.cause}", error.remedy, code=code)


def fitted(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Check one input against ``spec``, and return it in the dtype and layout that the runtime needs."""
    return Signature((spec,), (), (), {}).check([_cast_width(tensor, spec)])[0]


def _cast_width(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Convert ``tensor`` to the spec's dtype if only the width differs, as it does for NumPy's default float64.

    Integers are not converted to floats, because such integers are usually pixels that were never normalized.
    """
    wanted = getattr(torch, spec.dtype)
    if tensor.dtype == wanted or tensor.is_floating_point() != wanted.is_floating_point:
        return tensor
    converted = tensor.to(wanted)
    return converted if wanted.is_floating_point or torch.equal(converted.to(tensor.dtype), tensor) else tensor


def bind_each(role: str, source: Iterable[Any], signature: Signature) -> Iterator[Sample]:
    """Yield each item of ``source`` as a sample with flat inputs. Dtypes and shapes are not checked yet."""
    with boundary(
        f"The {role} samples could not be read", "Correct the code that yields them.", UsageError, code="bad-samples"
    ):
        for index, value in enumerate(source):
            try:
                tensors = signature.bind(*split_call(value.inputs if isinstance(value, Labelled) else value))
                sample = Sample(f"sample {index}", tensors)
                if isinstance(value, Labelled):
                    sample = fill_batch(sample, signature, labels.by_row(value.labels, tensors, signature))
            except UsageError as error:
                raise located(f"{role} sample {index}", error) from None
            yield sample


def fill_batch(sample: Sample, signature: Signature, targets: Sequence[Any] | None) -> Sample:
    """Return the sample with its ``targets``. A short last batch is filled by repeating its rows, not dropped."""
    tensors = [_with_enough_rows(tensor, spec) for tensor, spec in zip(sample.tensors, signature.inputs, strict=True)]
    return Sample(sample.label, tensors, targets=targets or [None] * labels.rows_in(sample.tensors, signature))


def _with_enough_rows(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    is_short = bool(spec.shape) and tensor.dim() == len(spec.shape) and 0 < len(tensor) < spec.largest[0]
    if spec.fits(tensor.shape) or not is_short:
        return tensor
    first = spec.shape[0]
    rows = next(size for size in first.sizes if size >= len(tensor)) if isinstance(first, Axis) else first
    return resized(tensor, (rows or 1, *tensor.shape[1:]))


def described(signature: Signature) -> list[dict[str, Any]]:
    """Return the method's inputs as the manifest describes them."""
    return [spec.to_json() for spec in signature.inputs]


def _reader_arguments(
    path: Path, model: Model, signature: Signature, context: Context, scored_as: Kind | None
) -> dict[str, Any]:
    shapes = {"inputs": described(signature), "signature": signature}
    return {"path": path, "model": model, "context": context, "scored_as": scored_as, **shapes}


def from_plugin(
    path: Path, model: Model, signature: Signature, context: Context, scored_as: Kind | None
) -> Iterable[Any] | None:
    """Return the samples of the one installed plugin that reads ``path``, or None."""
    arguments = _reader_arguments(path, model, signature, context, scored_as)
    offers = {plugin.name: plugin.call("load_samples", UsageError, **arguments) for plugin in discovery.all_plugins()}
    claims = {name: samples for name, samples in offers.items() if samples is not None}
    if len(claims) > 1:
        raise UsageError(
            f"The plugins {' and '.join(claims)} each read {path}.",
            "Uninstall one, or give arrays.",
            code="plugin-conflict",
        )
    return next(iter(claims.values()), None)
