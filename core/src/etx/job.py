"""What the user asked for, and the export that is planned from it before any slow work."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etx import bridge, catalog, versions
from etx.catalog import PassEntry, RecipeEntry
from etx.context import Context
from etx.errors import UsageError
from etx.options import parse_options
from etx.ordering import select_passes
from etx.recipe import ExportRecipe, Mode


@dataclass(frozen=True)
class InputShape:
    """An ``--input`` flag. With no dtype, it keeps that of the model's own example, else it is float32."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


@dataclass(frozen=True)
class DynamicAxis:
    """A ``--dynamic`` flag."""

    name: str
    axis: int
    min: int
    max: int


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of ``etx.export``, and those that only the command line has."""

    model: Any
    example_inputs: Any = None
    recipe: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    calibration: Any = None
    evaluation: Any = None
    max_samples: int | None = None
    model_options: Mapping[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    passes: Sequence[str] = ()
    skip_passes: Sequence[str] = ()
    keep_float: Sequence[str] = ()
    keep_on_cpu: Sequence[str] = ()
    train: Callable[[Any], object] | str | None = None
    verify: bool = True
    min_sqnr: float | None = None
    min_agreement: float | None = None
    input_shapes: Sequence[InputShape] = ()
    dynamic_axes: Sequence[DynamicAxis] = ()
    debug: bool = False
    # Verify only on the samples that a search is not shown.
    hold_out: bool = False


@dataclass(kw_only=True)
class Job:
    """One export. ``owner`` is None for a recipe that the user built."""

    request: Request
    recipe: ExportRecipe
    owner: RecipeEntry | None
    passes: list[PassEntry]
    context: Context
    debug: bool
    # Whether this export was the first in its process to import torch.
    is_first: bool = False
    progress: Callable[[str], None] = lambda step: None
    debug_files: dict[str, bytes] = field(default_factory=dict)

    def ask_owner(self, hook: str, **arguments: Any) -> Any:
        if self.owner is None:
            return None
        return self.owner.plugin.call(hook, name=self.owner.spec.name, context=self.context, **arguments)


def plan(request: Request, has_training: bool = True) -> Job:
    """A tester is given its training function later, so for it ``has_training`` is False."""
    _check_budgets(request)
    is_first = "torch" not in sys.modules
    request = replace(request, keep_float=_names(request.keep_float), keep_on_cpu=_names(request.keep_on_cpu))
    added, skipped = _names(request.passes), _names(request.skip_passes)
    recipe = bridge.converted(request.recipe)
    if isinstance(recipe, str):
        entry = catalog.find_recipe(recipe)
        select_passes(entry.spec.passes, added, skipped)  # Refuse a bad name before the recipe imports torch.
        recipe = entry.create(request.options)
    elif not isinstance(recipe, ExportRecipe):
        raise UsageError(
            "No recipe was given." if recipe is None else f"The recipe is a {type(recipe).__name__}.",
            "Pass recipe= a name from etx.list_recipes(), or an etx.ExportRecipe.",
        )
    elif request.options:
        raise UsageError("Options apply only to a recipe that is given by name.", "Pass them to etx.get_recipe.")
    else:
        catalog.require("ExecuTorch", versions.checks())
    if has_training:
        _check_training(request, recipe)

    owner, context = None, Context(recipe=recipe.name or "custom")
    if recipe._origin:
        context.recipe, context.options = recipe._origin
        owner = catalog.find_recipe(context.recipe)
    passes = select_passes(owner.spec.passes if owner else (), added, skipped)
    context.keep_float, context.keep_on_cpu = tuple(request.keep_float), tuple(request.keep_on_cpu)
    context.passes = tuple(entry.name for entry in passes)
    debug = request.debug or recipe.mode == Mode.DEBUG
    return Job(
        request=request, recipe=recipe, owner=owner, passes=passes, context=context, debug=debug, is_first=is_first
    )


def check(request: Request) -> None:
    """Refuse what is wrong on any machine, for a recipe that is given by name. It imports no torch."""
    _check_budgets(request)
    entry = catalog.find_recipe(request.recipe)
    select_passes(entry.spec.passes, request.passes, request.skip_passes)
    parse_options(entry.name, entry.spec.options, request.options)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _check_budgets(request: Request) -> None:
    if request.max_samples is not None and (not isinstance(request.max_samples, int) or request.max_samples < 1):
        raise UsageError(f"The most samples to use is {request.max_samples}.", "Give a whole number from 1.")
    if request.min_sqnr is not None and not math.isfinite(request.min_sqnr):
        raise UsageError(f"The lowest SQNR is {request.min_sqnr}.", "Give a number of decibels, such as 25.")
    if request.min_agreement is not None and not 0 <= request.min_agreement <= 1:
        raise UsageError(f"The lowest agreement is {request.min_agreement}.", "Give a share from 0 to 1, such as 0.98.")
    if not request.verify and (request.min_sqnr is not None or request.min_agreement is not None):
        raise UsageError("An accuracy floor cannot be checked with verification off.", "Drop one of the two.")


def _check_training(request: Request, recipe: ExportRecipe) -> None:
    is_qat = bool(recipe.quantization_recipe and recipe.quantization_recipe.is_qat)
    if is_qat and request.train is None:
        raise UsageError(
            "Quantization-aware training needs a function that trains the model.",
            "Pass train=function, or --train file.py:function. It is called with the model to train.",
        )
    if request.train is not None and not is_qat:
        raise UsageError(
            "A training function was given, but the recipe does not train.",
            "Turn on the recipe's qat option, or drop the function.",
        )
