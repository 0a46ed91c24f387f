"""Check a request, and resolve its recipe and passes, before any slow work."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etx import limits
from etx.errors import UsageError
from etx.job.request import Floors, Request
from etx.registry import bridge, catalog, runners, versions
from etx.registry.active import ActivePlugins, scheme_owner
from etx.registry.catalog import PassEntry, RecipeEntry
from etx.registry.ordering import select_passes
from etx.spec.context import Context
from etx.spec.options import parse_options
from etx.spec.recipe import ExportRecipe, LoweringRecipe, Mode
from etx.spec.records import Model, Stage


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that is decided about an export. ``owner`` is None for a recipe that the user built."""

    request: Request
    recipe: ExportRecipe
    owner: RecipeEntry | None
    passes: Sequence[PassEntry]
    plugins: ActivePlugins
    context: Context
    # Whether this export was the first in its process to import torch.
    is_first: bool
    # The plan of the user's ``cpu_recipe``.
    cpu_plan: Plan | None = None

    @property
    def debug(self) -> bool:
        return self.request.debug or self.recipe.mode == Mode.DEBUG

    @property
    def floors(self) -> Floors:
        is_float32 = self.recipe.min_sqnr is None and not self.recipe.quantization_recipe
        return self.request.floors((self.cpu_plan if self.cpu_plan and is_float32 else self).recipe.min_sqnr)

    @property
    def will_train(self) -> bool:
        return bool(self.recipe.quantization_recipe and self.recipe.quantization_recipe.is_qat)

    @property
    def has_source_transform(self) -> bool:
        return bool(self.recipe.quantization_recipe and self.recipe.quantization_recipe.ao_quantization_configs)

    def passes_of(self, stage: Stage) -> list[Any]:
        """First the recipe's own pass objects, and then the named passes."""
        own = {
            "aten": self.recipe.pre_edge_transform_passes,
            "quantized": self.recipe._after_quantization,
            "edge": (self.recipe.lowering_recipe or LoweringRecipe()).edge_transform_passes,
        }
        return [*(own.get(stage) or ()), *(entry for entry in self.passes if entry.spec.stage == stage)]


def make_plan(request: Request, context: Context | None = None, has_training: bool = True) -> Plan:
    """A tester is given its training function later, so for it ``has_training`` is False."""
    check_request(request)
    plugins = active_plugins(request)
    for name, value in (*request.options.items(), *request.model_options.items()):
        limits.check_nesting(f"The option {name}", value)
    is_first = "torch" not in sys.modules
    lists: dict[str, Any] = {key: _names(getattr(request, key)) for key in ("plugins", "keep_float", "keep_on_cpu")}
    request = replace(request, **lists)
    request = prepare_request(request, plugins)
    added, skipped = _names(request.passes), _names(request.skip_passes)
    recipe = bridge.converted(request.recipe)
    if isinstance(recipe, str):
        recipe = catalog.find_recipe(recipe).create(request.options)
    elif not isinstance(recipe, ExportRecipe):
        raise UsageError(
            "No recipe was given." if recipe is None else f"The recipe is a {type(recipe).__name__}.",
            "Pass recipe= a name from etx.list_recipes(), or an etx.ExportRecipe.",
            code="unknown-recipe",
        )
    elif request.options:
        raise UsageError(
            "Options apply only to a recipe that is given by name.", "Pass them to etx.get_recipe.", code="bad-option"
        )
    else:
        catalog.require("ExecuTorch", versions.checks())
    if has_training:
        _check_training(request, recipe)

    owner, context = None, context or Context()
    context.recipe = recipe.name or "custom"
    if recipe._origin:
        context.recipe, context.options = recipe._origin
        owner = catalog.find_recipe(context.recipe)
    passes = select_passes(owner.spec.passes if owner else (), added, skipped)
    context.keep_float, context.keep_on_cpu = tuple(request.keep_float), tuple(request.keep_on_cpu)
    context.passes, context.fit_on = tuple(entry.name for entry in passes), request.fit_on
    plan = Plan(
        request=request, recipe=recipe, owner=owner, passes=passes, plugins=plugins, context=context, is_first=is_first
    )
    return replace(plan, cpu_plan=make_plan(second, has_training=False)) if (second := cpu_request(request)) else plan


def cpu_request(request: Request) -> Request | None:
    """Return the request under which the CPU recipe takes its part, if there is such a recipe."""
    if request.cpu_recipe is None:
        return None
    return Request(model=None, recipe=request.cpu_recipe, keep_float=request.keep_float, fit_on=request.fit_on)


def active_plugins(request: Request) -> ActivePlugins:
    """Find the plugins that take part in this export. It imports no torch, and refuses a name that is unknown."""
    origin = getattr(request.recipe, "_origin", None)
    name = origin[0] if origin else request.recipe
    recipes = [catalog.find_recipe(name)] if isinstance(name, str) else []
    defaults = [default for entry in recipes for default in entry.spec.passes]
    passes = select_passes(defaults, _names(request.passes), _names(request.skip_passes))
    models = request.model.module if isinstance(request.model, Model) else request.model
    schemes = map(scheme_owner, models.values() if isinstance(models, Mapping) else [models])
    for_cpu = active_plugins(second).chosen if (second := cpu_request(request)) else ()
    owners = [*(entry.plugin for entry in (*recipes, *passes)), *for_cpu, *schemes]
    return ActivePlugins.of(_names(request.plugins), owners)


def prepare_request(request: Request, plugins: ActivePlugins) -> Request:
    for plugin in plugins.implementing("prepare_request"):
        request = plugin.call("prepare_request", request=request) or request
    return request


def check(request: Request) -> None:
    """Refuse what is wrong on any machine, and a missing runner, for a recipe given by name. It imports no torch."""
    check_request(request)
    prepare_request(request, active_plugins(request))
    entry = catalog.find_recipe(request.recipe)
    parse_options(entry.name, entry.spec.options, request.options)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def check_request(request: Request) -> None:
    """Its budgets and its runner."""
    if request.max_samples is not None and (not isinstance(request.max_samples, int) or request.max_samples < 1):
        raise UsageError(f"The most samples to use is {request.max_samples}.", "Give a whole number from 1.")
    if request.min_sqnr is not None and not math.isfinite(request.min_sqnr):
        raise UsageError(f"The lowest SQNR is {request.min_sqnr}.", "Give a number of decibels, such as 25.")
    if request.min_agreement is not None and not 0 <= request.min_agreement <= 1:
        raise UsageError(f"The lowest agreement is {request.min_agreement}.", "Give a share from 0 to 1, such as 0.98.")
    if not request.verify and replace(request.floors(), metrics=()).are_set:
        raise UsageError("An accuracy floor cannot be checked with verification off.", "Drop one of the two.")
    if not request.verify and (request.metrics or request.max_drop):
        raise UsageError("A metric cannot be measured with verification off.", "Drop one of the two.")
    if not request.verify and request.runner is not None:
        raise UsageError("A runner is of no use with verification off.", "Drop one of the two.")
    if isinstance(request.runner, str):
        runners.find_runner(request.runner).checked_options(request.runner_options)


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
