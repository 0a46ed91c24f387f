"""Workers run these jobs. ``case`` returns an outcome, ``isolation`` checksums, and the others their problems."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import etx
from etx.testing import check_pass
from etx_plugin_devkit import installed
from etx_plugin_devkit.conformance.cases import build
from etx_plugin_devkit.conformance.isolation import EMPTY, Checksums


def case(name: str, recipe: str) -> tuple[str, str, float | None]:
    model, samples, shapes = build(name)
    try:
        manifest = etx.export(model, samples[0], recipe, calibration=samples, dynamic_shapes=shapes).manifest
    except etx.EtxError as error:
        return _status_of(error), " ".join(error.cause.split()), None
    checked, delegation = manifest["verification"], manifest["delegation"]
    if checked["status"] != "passed":
        return "unverified", checked["note"], None
    warned = dict(zip(manifest["warning_codes"], manifest["warnings"], strict=True))
    if "lowering-loss" in warned:
        return "wrong", warned["lowering-loss"], checked["sqnr_db"]
    # Converting to and from integers beside a partition is part of delegating.
    left = [entry["op"] for entry in delegation["fallback"] if not entry["op"].startswith("quantized_decomposed.")]
    status = "delegated" if delegation["delegated_ops"] and not left else "fell back"
    return status, ", ".join(left), checked["sqnr_db"]


def _status_of(error: etx.EtxError) -> str:
    """Classify a failed export. It was refused if it ended in an etx error or a ``NotImplementedError``."""
    causes = []
    link = error.__cause__
    while link is not None and link not in causes:
        causes.append(link)
        link = link.__cause__
    if error.code in ("no-kernel", "quantization-loss"):
        return "refused"
    if any(isinstance(cause, etx.RunError) for cause in causes):
        return "crashed"
    if isinstance(error, etx.VerificationError):
        return "wrong"
    is_meant = not causes or any(isinstance(cause, NotImplementedError) for cause in causes)
    return "refused" if is_meant or isinstance(error, etx.UsageError) else "crashed"


def _checksum(recipe: str) -> str | None:
    """Return the checksum of the first network that the recipe exports, or None if it exports none."""
    for name in ("classifier", "mlp", "conv2d", "add"):
        model, samples, _ = build(name)
        try:
            chosen = etx.ExportRecipe() if recipe == EMPTY else recipe
            result = etx.export(model, samples[0], chosen, calibration=samples, verify=False)
            return hashlib.sha256(result.buffer).hexdigest()
        except etx.EtxError:
            continue
    return None


def same_bytes(recipe: str) -> list[str]:
    first = _checksum(recipe)
    if first is None:
        return [f"{recipe} exports none of the simplest networks."]
    return [] if first == _checksum(recipe) else [f"Two exports of one model with {recipe} gave different bytes."]


def isolation(witness: str, prefix: str | None = None, recipes: Sequence[str] = ()) -> Checksums:
    """Export with the empty recipe and with ``witness``, before and after the plugin ``prefix`` is used."""
    before = {name: _checksum(name) for name in dict.fromkeys([EMPTY, witness])}
    if prefix:
        _entry_module(prefix)
    for recipe in recipes:
        _checksum(recipe)
    return Checksums(before, {name: _checksum(name) for name in before})


def _entry_module(prefix: str) -> Any:
    return installed.entry_points()[prefix].load()


def _spec(recipe: str) -> etx.RecipeSpec:
    return next(spec for spec in etx.list_recipes() if spec.name == recipe)


def fresh(recipe: str) -> list[str]:
    prefix, _, name = recipe.partition("/")
    made = [etx.get_recipe(recipe) for _ in range(2)]
    if hook := getattr(_entry_module(prefix), "create_recipe", None):  # The core copies a recipe's outer layer.
        offered = {"name": name, "options": _spec(recipe).options()}
        made = [hook(**{key: offered[key] for key in inspect.signature(hook).parameters}) for _ in range(2)]
    first = {id(part) for _, part in _mutable_parts(made[0], "recipe")}
    shared = [path for path, part in _mutable_parts(made[1], "recipe") if id(part) in first]
    return [f"Two calls of create_recipe for {recipe} share one object, {path}." for path in shared[:1]]


def _mutable_parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    if value is None or is_code or isinstance(value, str | bytes | int | float | enum.Enum | etx.Options):
        return
    if not isinstance(value, tuple):
        yield path, value
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _mutable_parts(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and type(value).__name__.endswith("Recipe"):
        for field in dataclasses.fields(value):
            yield from _mutable_parts(getattr(value, field.name), f"{path}.{field.name}")


def bad_options(recipe: str) -> list[str]:
    problems = []
    for key in ("no_such_option", *_spec(recipe).options.model_fields):
        try:
            etx.get_recipe(recipe, **{key: object()})
        except etx.UsageError:
            continue
        problems.append(f"{recipe} takes any object as its option {key}; give that option a type.")
    return problems


def pass_keeps_results(name: str, stage: str, recipe: str | None, cases: Sequence[str]) -> list[str]:
    """Run the pass alone, in float and in PyTorch, so that it is judged without the backend or a runner."""
    # In a quantized recipe, a pass of that stage may itself quantize, which costs up to an int8 step. So may one
    # of a recipe that has a floor of its own, as for 16-bit floats.
    made = etx.get_recipe(recipe) if recipe and stage == "quantized" else etx.ExportRecipe()
    may_quantize = made.quantization_recipe is not None or made.min_sqnr is not None
    for case_name in cases:
        model, samples, shapes = build(case_name)
        outputs = model(*samples[0])
        peak = max(float(item.detach().abs().max()) for item in (outputs if isinstance(outputs, tuple) else [outputs]))
        try:
            atol = peak / 127 if may_quantize else 1e-4
            check_pass(name, model, samples[0], samples=samples[1:], dynamic_shapes=shapes, recipe=recipe, atol=atol)
        except AssertionError as error:
            return [f"The pass {name} changes the result of the case {case_name}. {error}"]
        except etx.EtxError as error:
            if _status_of(error) != "refused":
                return [f"The pass {name} fails on the case {case_name}. {error.cause}"]
    return []
