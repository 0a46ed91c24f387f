"""Compute the cache key of a model that code has built, from the captured graphs and the preprocessed samples.

Whatever a factory imports, reads or downloads can reach the program only through those. Anything else that its code
does can change only the verdict, which ``verdict.py`` checks on each cache hit.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from etx.data.samples import Sample
from etx.graph import control_flow
from etx.graph.nodes import calls
from etx.job.method import Method
from etx.job.request import Request
from etx.job.selection import Selection
from etx.program import side_files
from etx.spec.context import Context
from etx.spec.records import Model
from etx.verification.expectation import run_calls
from etx_builtins.cache import keys
from etx_builtins.generation import generates
from etx_builtins.generation.samples import has_sequences, probes_of


def key_of(request: Request, context: Context, methods: Sequence[Method]) -> str | None:
    """Return the cache key of the captured methods, or None if the export cannot be cached.

    It cannot be cached if reading the samples would exhaust them, or if a second reading might return other samples.
    """
    group = methods[0].group
    if group.source and not has_sequences(methods[0]):
        return None  # Only the plugin that supplies these samples knows what they hold.
    models = [*(method.model for method in methods), *([group.model] if group.source else [])]
    sources = [source for model in models for source in (model.calibration, model.evaluation)]
    if not all(isinstance(source, str | os.PathLike | list | tuple | None) for source in sources):
        return None
    if request.metrics and not all(map(_is_scored_by_data, models)):
        return None
    digest = hashlib.sha256(repr((context.warnings, context.notes)).encode())
    aside = Context(recipe=context.recipe, options=context.options)
    selection = Selection(request, aside)
    parts = (part for method in methods for part in _method_parts(method, selection, request.verify))
    whole = _group_parts(methods[0], selection)
    # A generating model is scored on parts of its files that its calls do not contain, such as transcripts.
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    for part in itertools.chain(
        parts, whole, map(keys.of_path, paths if request.metrics and generates(methods[0]) else ())
    ):
        for chunk in _chunks(part):
            digest.update(chunk)
    digest.update(repr((aside.warnings, aside.notes)).encode())
    return digest.hexdigest()


def _is_scored_by_data(model: Model) -> bool:
    """Tell whether the model's scores depend only on data. A ``decode`` or ``generate`` function may read anything."""
    given = [source for source in (model.calibration, model.evaluation) if isinstance(source, list | tuple)]
    return model.decode is None and not any(getattr(item, "generate", None) for source in given for item in source)


def _method_parts(method: Method, selection: Selection, verifies: bool) -> Iterator[Any]:
    """Yield everything about one method that goes into the key."""
    model = method.model
    yield method.name, method.signature.to_json(), method.suspect_sizes, dict(model.source), dict(model.padding)
    yield control_flow.sites_in(method.program)
    for program in control_flow.with_bodies(method.program):
        yield str(program.graph_signature), control_flow.without_keys(program.graph_module.print_readable(False))
        yield [(node.meta.get("nn_module_stack"), node.meta.get("custom")) for node in calls(program.graph_module)]
        for name, tensor in (*program.state_dict.items(), *program.constants.items()):
            yield from (name, tensor)
    yield from method.example
    for role in ("calibration", "evaluation"):
        yield role, getattr(model, role) is None
        if getattr(model, role) is not None and not method.group.source:
            for sample in selection.stream(role, method):
                yield from (*sample.tensors, *(sample.targets or ()))
    yield list(model.class_names), model.preprocess is None
    yield model.builtin_samples is None
    if model.builtin_samples is not None and model.calibration is None and not method.group.source:
        yield from (tensor for sample in selection.stream("built-in", method) for tensor in sample.tensors)
    if model.builtin_calibration is not None and not method.group.source:
        yield from (tensor for sample in selection.stream("built-in calibration", method) for tensor in sample.tensors)
    if verifies:
        yield from _eager_outputs(method, selection)


def _group_parts(method: Method, selection: Selection) -> Iterator[Any]:
    """Yield everything that the methods have in common and that goes into the key."""
    group, model = method.group, method.group.model
    yield (
        dict(model.source),
        group.constant_methods,
        side_files.checksums(model.files),
        model.logits_method,
        group.shared,
    )
    given = {
        "calibration": model.calibration,
        "evaluation": model.evaluation,
        "built-in": model.builtin_samples,
        "built-in calibration": model.builtin_calibration,
    }
    roles = [role for role, source in given.items() if source is not None and group.source]
    streams = (selection.stream(role, method, for_passes=role == "built-in calibration") for role in roles)
    for sequence in itertools.chain(itertools.chain.from_iterable(streams), probes_of(group, selection.context)):
        yield sequence.targets
        for call in sequence.calls:
            yield from (call.label, call.method, *call.inputs)
            # A function is called again on each cache hit.
            if call.expected is not None and not callable(call.expected):
                yield from call.expected_outputs()


def _eager_outputs(method: Method, selection: Selection) -> Iterator[Any]:
    """Yield the eager model's outputs on the example and on the first sample of verification.

    A model that differs slightly from its graph still passes verification, but with different figures.
    """
    first = [] if method.group.source else itertools.islice(selection.for_verification(method)[1], 1)
    for sample in (Sample("the example", method.example), *first):
        results = run_calls(method.reference, [sample])
        yield from results[0] if results else ["refused"]


def _chunks(part: Any) -> Iterator[Any]:
    """Yield the bytes that represent ``part`` in the key."""
    # The boxes that label an image.
    if isinstance(part, dict) and any(hasattr(value, "tolist") for value in part.values()):
        yield from _chunks({key: value.tolist() if hasattr(value, "tolist") else value for key, value in part.items()})
    elif not isinstance(part, torch.Tensor):
        yield f"{part!r}\n".encode()
    elif hasattr(part, "__tensor_flatten__"):  # A weight that torchao has wrapped with its scales.
        names, settings = part.__tensor_flatten__()
        for item in (type(part), settings, *(getattr(part, name) for name in names)):
            yield from _chunks(item)
    else:
        yield from _chunks((part.dtype, part.shape))
        yield part.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
