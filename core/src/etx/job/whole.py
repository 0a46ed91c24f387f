"""Check what a model brings for the program as a whole, before any slow step."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from etx.data import labels, samples, sequences
from etx.errors import UsageError, boundary, suggest
from etx.job.group import Group
from etx.job.request import Request
from etx.program import side_files
from etx.spec.metrics import Labelled
from etx.spec.records import Model

_ROLES = ("calibration", "evaluation")


def group_of(model: Model, given: dict[str, Any], request: Request) -> Group:
    """``given`` has the samples, and gets others in the place of those that have been looked into."""
    names = list(model.module) if isinstance(model.module, Mapping) else ["forward"]
    _check_constants(model.constant_methods, names)
    side_files.check_names(model.files)
    if wrong := [name for name, content in model.files.items() if not isinstance(content, bytes)]:
        raise UsageError(f"The side file {wrong[0]} is not bytes.", "Give its content.", code="bad-model")
    _check_labels(model, given, request)
    holds_calls = [_holds_calls(given, role, request.max_samples) for role in _ROLES]
    if model.logits_method is not None:
        _check_generating(model, names, given, request)
    elif request.max_kl is not None:
        raise UsageError(
            "A budget for KL divergence was set, and this model does not generate.",
            "Drop it, or give a hub model a task that generates, such as -M task=text-generation.",
        )
    elif not any(holds_calls):
        return Group(model)
    for role in _ROLES:
        samples.check_source(role, given[role])
    model = dataclasses.replace(model, **{role: given[role] for role in _ROLES})
    return Group(model, has_sequences=True, is_borrowed=bool(model.logits_method) and isinstance(request.model, str))


def _check_labels(model: Model, given: dict[str, Any], request: Request) -> None:
    """What can be told before the model is captured. An iterator can be looked into only here."""
    needy = [metric.name for metric in request.metrics if metric.needs_labels]
    if not needy or (isinstance(model.module, Mapping) and model.logits_method is None):
        return
    role = "calibration" if given["evaluation"] is None else "evaluation"
    if given[role] is None:
        raise UsageError(f"{needy[0]} needs samples with labels, and none were given.", labels.FORMS, code="no-labels")
    if isinstance(given[role], Iterator):
        if not all(isinstance(sample, Labelled) and sample.labels is not None for sample in _first(given, role)):
            raise UsageError(
                f"{needy[0]} needs labels, and the {role} samples have none.", labels.FORMS, code="no-labels"
            )


def _reading(role: str) -> AbstractContextManager[None]:
    remedy = "Correct the code that yields them."
    return boundary(f"The {role} samples could not be read", remedy, UsageError, code="bad-samples")


def _first(given: dict[str, Any], role: str) -> list[Any]:
    """An iterator's first sample, if it has one. It is put back."""
    with _reading(role):
        first = list(itertools.islice(given[role], 1))
    given[role] = itertools.chain(first, given[role])
    return first


def _holds_calls(given: dict[str, Any], role: str, most: int | None) -> bool:
    source = given[role]
    if isinstance(source, Iterator):
        if not any(map(sequences.is_sequence, _first(given, role))):
            return False
        with _reading(role):
            # Each method reads them. One more than the limit tells that it has cut.
            source = given[role] = list(itertools.islice(given[role], most and most + 1))
    return isinstance(source, list | tuple) and any(map(sequences.is_sequence, source[:1]))


def _check_generating(model: Model, names: list[str], given: Mapping[str, Any], request: Request) -> None:
    if model.logits_method not in names:
        raise UsageError(
            f"logits_method is {model.logits_method}, which is no method.",
            suggest(str(model.logits_method), names),
            code="bad-model",
        )
    if request.input_shapes or request.dynamic_axes:
        raise UsageError(
            "--input and --dynamic do not apply to a model that generates.", "For a hub model, use -M context=N."
        )
    if request.verify and model.builtin_samples is None and all(given[role] is None for role in _ROLES):
        raise UsageError(
            "A model that generates is verified on sequences of calls, and there are none.",
            "Give evaluation= lists of etx.Call: a prompt, and then single steps.",
            code="bad-samples",
        )


def _check_constants(constants: Mapping[str, Any], methods: list[str]) -> None:
    for name, value in constants.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not isinstance(name, str) or not name or name in methods or name == "shares_state":
            raise UsageError(f"{name!r} cannot be the name of a constant method.", "Choose another.", code="bad-model")
        if not all(map(_can_be_constant, items)):
            raise UsageError(
                f"The constant method {name} returns {value!r:.60}.",
                "Give a finite number of 64 bits, a truth value, a text, or a list of those.",
                code="bad-model",
            )


def _can_be_constant(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**63)
