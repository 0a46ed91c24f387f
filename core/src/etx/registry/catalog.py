"""This module resolves the names of recipes and passes to the plugins that own them."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from etx.errors import EtxError, ExportError, UnavailableError, UsageError, boundary, suggest
from etx.registry import bridge, discovery, versions
from etx.registry.discovery import Plugin
from etx.registry.quiet import no_logs
from etx.spec.context import Context
from etx.spec.options import parse_options
from etx.spec.recipe import ExportRecipe
from etx.spec.records import Check, Options, PassSpec, RecipeSpec, RunnerSpec


@dataclass(frozen=True)
class Offer:
    """An offer is a recipe or a pass, together with the plugin that has it."""

    plugin: Plugin
    spec: RecipeSpec | PassSpec

    @property
    def name(self) -> str:
        return f"{self.plugin.name}/{self.spec.name}"


@dataclass(frozen=True)
class PassEntry(Offer):
    spec: PassSpec


@dataclass(frozen=True)
class RecipeEntry(Offer):
    spec: RecipeSpec

    def checks(self, options: Options | None = None) -> list[Check]:
        """Check what the recipe needs on this machine, with ``options`` or else with its defaults."""
        return checks_of(self.name, self.plugin, "check_recipe", self.spec, options)

    def ask(self, hook: str, context: Context, **arguments: Any) -> Any:
        """Call a hook of the recipe's plugin during an export, and return its answer."""
        return self.plugin.call(hook, name=self.spec.name, context=context, **arguments)

    def create(self, given: Mapping[str, Any]) -> ExportRecipe:
        options = parse_options(self.name, self.spec.options, given)
        require(self.name, [*versions.checks(), *self.checks(options)])
        with no_logs():
            recipe = bridge.converted(self.plugin.call("create_recipe", name=self.spec.name, options=options))
        if not isinstance(recipe, ExportRecipe):
            raise ExportError(
                f"create_recipe gave a {type(recipe).__name__} for {self.name}, not an etx.ExportRecipe.",
                f"Report this to the makers of {self.plugin.distribution}.",
                code="plugin-failed",
            )
        return dataclasses.replace(recipe, name=self.name, _origin=(self.name, options))


def checks_of(
    name: str, plugin: Plugin, hook: str, spec: RecipeSpec | RunnerSpec, options: Options | None
) -> list[Check]:
    """Return the checks that a plugin's hook makes. If the hook raises, the result is one failed check."""
    try:
        with boundary(f"The {plugin.name} plugin failed in {hook}", code="plugin-failed"):
            given = spec.options.model_construct() if options is None else options
            return [dataclasses.replace(check) for check in plugin.call(hook, name=spec.name, options=given) or ()]
    except EtxError as error:
        return [Check(name, False, error.cause, error.remedy)]


def require(what: str, checks: list[Check]) -> None:
    if failed := [check for check in checks if not check.ok]:
        causes = "; ".join(f"{check.name}: {check.detail or 'missing'}" for check in failed)
        remedies = dict.fromkeys(check.remedy for check in failed if check.remedy)
        raise UnavailableError(f"{what} is not available on this machine. {causes}", "\n".join(remedies))


def all_recipes() -> list[RecipeEntry]:
    return [RecipeEntry(plugin, spec) for plugin in discovery.all_plugins() for spec in plugin.recipes.values()]


def all_passes() -> list[PassEntry]:
    return [PassEntry(plugin, spec) for plugin in discovery.all_plugins() for spec in plugin.passes.values()]


def find_recipe(name: str) -> RecipeEntry:
    """Return the recipe that has this full name or alias."""
    plugin, short = _owner(name)
    if plugin and short in plugin.recipes:
        return RecipeEntry(plugin, plugin.recipes[short])
    claims = [entry for entry in all_recipes() if name in entry.spec.aliases]
    # An alias that starts with a plugin's prefix is that plugin's, whoever else claims it.
    claims = [entry for entry in claims if name.startswith(f"{entry.plugin.name}_")] or claims
    if len(claims) > 1:
        both = " and ".join(entry.name for entry in claims)
        raise UsageError(f"{name} is an alias of {both}.", "Use the full name.", code="plugin-conflict")
    if claims:
        return claims[0]
    raise unknown("recipe", name, [known for entry in all_recipes() for known in (entry.name, *entry.spec.aliases)])


def find_pass(name: str) -> PassEntry:
    """Return the pass that has this full name."""
    plugin, short = _owner(name)
    if plugin and short in plugin.passes:
        return PassEntry(plugin, plugin.passes[short])
    raise unknown("pass", name, [entry.name for entry in all_passes()])


def _owner(name: str) -> tuple[Plugin | None, str]:
    prefix, _, short = name.partition("/")
    return (discovery.load_plugin(prefix) if prefix in discovery.entry_points() else None), short


def unknown(kind: str, name: str, known: list[str]) -> EtxError:
    listing = f"`etx {'passes' if kind == 'pass' else f'{kind}s'}` lists what is installed."
    prefix, short = re.split(r"[/_]", name)[0], name.partition("/")[2]
    # A pass that has moved to another plugin keeps its short name.
    namesakes = [full for full in known if kind == "pass" and short and full.endswith(f"/{short}")]
    also = f" There is also {' and '.join(namesakes)}." if namesakes else ""
    if prefix in discovery.entry_points():
        plugin = discovery.load_plugin(prefix)
        if plugin.problem:
            return UnavailableError(
                f"The {kind} {name} is not available, because its plugin was set aside: {plugin.problem}",
                f"Repair or reinstall {plugin.distribution}.{also}",
                code="plugin-set-aside",
            )
        remedy = f"Did you mean {' or '.join(namesakes)}?" if namesakes else suggest(name, known, listing)
        return UsageError(f"There is no {kind} named {name}.", remedy, code=f"unknown-{kind}")
    if endings := [full for full in known if full.endswith(f"/{name}")]:
        return UsageError(
            f"The {kind} name {name} lacks its prefix.", f"Did you mean {' or '.join(endings)}?", code=f"unknown-{kind}"
        )
    misspelled = suggest(prefix, discovery.entry_points(), listing) != listing
    if misspelled or prefix in (name, ""):
        remedy = suggest(name, known, listing) + also
        return UsageError(f"There is no {kind} named {name}.", remedy, code=f"unknown-{kind}")
    return UnavailableError(  # Nothing says that such a plugin exists, so no distribution is named.
        f"There is no {kind} named {name}, since no installed plugin has the prefix {prefix}.",
        f"{listing} If another plugin offers it, install that from its folder or its wheel.{also}",
        code="missing-plugin",
    )


def list_recipes() -> list[RecipeSpec]:
    """Return the recipes of every working plugin, under their full names."""
    listed = []
    for entry in all_recipes():
        spec = copy.copy(entry.spec)
        object.__setattr__(spec, "name", entry.name)  # The constructor refuses a prefix, to catch plugins' slips.
        listed.append(spec)
    return listed


def get_recipe(name: str, /, **options: Any) -> ExportRecipe:
    """Create the recipe that has this full name or alias. It keeps its default passes when given to ``export``."""
    return find_recipe(name).create(options)
