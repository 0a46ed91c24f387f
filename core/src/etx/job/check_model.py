"""Check what a model brings for the program as a whole, before any slow step."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from etx.data import samples
from etx.errors import UsageError, boundary
from etx.job.group import MethodGroup
from etx.job.plan import Plan
from etx.program import side_files
from etx.spec.records import Model

_ROLES = ("calibration", "evaluation")


def group_of(model: Model, given: dict[str, Any], plan: Plan) -> MethodGroup:
    """Check the model, and find who reads its samples. An iterator in ``given`` is replaced by one that is unread."""
    request = plan.request
    _check_constants(model.constant_methods, list(model.module) if isinstance(model.module, Mapping) else ["forward"])
    side_files.check_names(model.files)
    if wrong := [name for name, content in model.files.items() if not isinstance(content, bytes)]:
        raise UsageError(f"The side file {wrong[0]} is not bytes.", "Give its content.", code="bad-model")
    first_samples = {role: _first(given, role) for role in _ROLES}
    whole = dataclasses.replace(model, **{role: given[role] for role in _ROLES})
    arguments = {"model": whole, "request": request, "first_samples": first_samples}
    plan.plugins.answers("check_model", **arguments)
    if (source := plan.plugins.first_answer("create_sample_source", **arguments)) is None:
        return MethodGroup(model)
    for role in _ROLES:
        samples.check_source(role, given[role])
        if isinstance(given[role], Iterator):
            # Each method reads them. One more than the limit shows that the limit has cut them.
            with _reading(role):
                given[role] = list(itertools.islice(given[role], request.max_samples and request.max_samples + 1))
    whole = dataclasses.replace(model, **{role: given[role] for role in _ROLES})
    return MethodGroup(whole, source=source, is_borrowed=source.borrows_weights and isinstance(request.model, str))


def _first(given: dict[str, Any], role: str) -> list[Any]:
    """Return the first sample in a list, if it can be seen without using it up."""
    if not isinstance(given[role], Iterator):
        return list(given[role][:1]) if isinstance(given[role], list | tuple) else []
    with _reading(role):
        first = list(itertools.islice(given[role], 1))
    given[role] = itertools.chain(first, given[role])
    return first


def _reading(role: str) -> AbstractContextManager[None]:
    remedy = "Correct the code that yields them."
    return boundary(f"The {role} samples could not be read", remedy, UsageError, code="bad-samples")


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
