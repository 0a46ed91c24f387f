"""Find plugins through entry points, and keep a broken one from affecting the rest."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
import importlib_metadata
import pluggy

from etx.errors import EtxError, ExportError, UnavailableError, boundary, describe, suggest
from etx.spec import hooks
from etx.spec.metrics import MetricSpec
from etx.spec.records import PassSpec, RecipeSpec, RunnerSpec

CORE = "etx-core"
# The core's own features are plugins in this package. They offer nothing under a prefix, and so take none.
_BUILT_IN_MODULES = "etx_builtins."
# Each is called before a hook, with the plugin's prefix, the hook's name and its arguments.
listeners: list[Callable[[str, str, Mapping[str, Any]], None]] = []


@dataclass(frozen=True)
class Plugin:
    """A loaded plugin, or, if ``problem`` is set, one that was set aside and offers nothing."""

    name: str
    distribution: str
    version: str
    problem: str | None = None
    recipes: Mapping[str, RecipeSpec] = field(default_factory=dict)
    passes: Mapping[str, PassSpec] = field(default_factory=dict)
    schemes: Sequence[str] = ()
    commands: Mapping[str, click.Command] = field(default_factory=dict)
    metrics: Mapping[str, MetricSpec] = field(default_factory=dict)
    runners: Mapping[str, RunnerSpec] = field(default_factory=dict)
    # One manager each: a call reaches only its owner, and a failed registration leaves nothing behind.
    manager: pluggy.PluginManager = field(default_factory=lambda: pluggy.PluginManager("etx"))
    is_built_in: bool = False

    def call(self, hook: str, kind: type[EtxError] = ExportError, /, **arguments: Any) -> Any:
        """Return the result of this plugin's ``hook``, or None if it has none. What it raises becomes ``kind``."""
        with self.blamed(f"{hook} for {self.name}/{arguments['name']}" if "name" in arguments else hook, kind):
            return _call(self.manager, hook, **arguments)

    def blamed(self, where: str, kind: type[EtxError] = ExportError) -> contextlib.AbstractContextManager[None]:
        """Report an exception as this plugin's fault. A built-in's is reported as a failure of the step around it."""
        if self.is_built_in:
            return contextlib.nullcontext()
        remedy = f"If the input is sound, report this to the makers of {self.distribution}."
        return boundary(f"The {self.name} plugin failed in {where}", remedy, kind, code="plugin-failed")

    def implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return getattr(self.manager.hook, hook).get_hookimpls() if _implements(self.manager, hook) else []

    def takes(self, hook: str, argument: str) -> bool:
        return any(argument in implementation.argnames for implementation in self.implementations(hook))


class _ContractError(Exception):
    """A plugin broke the contract; the text is the whole reason."""


@functools.cache
def entry_points() -> dict[str, list[importlib_metadata.EntryPoint]]:
    """Return the entry points that claim each prefix. The built-ins are not among them."""
    found = defaultdict(list)
    for entry in importlib_metadata.entry_points(group="etx"):
        if not entry.module.startswith(_BUILT_IN_MODULES):
            found[entry.name].append(entry)
    return dict(sorted(found.items()))


@functools.cache
def built_in_plugins() -> list[Plugin]:
    """Load the plugins that ship in the core's wheel. None is ever set aside, since an export relies on each."""
    core = importlib_metadata.distribution(CORE)
    entries = sorted(entry for entry in core.entry_points if entry.module.startswith(_BUILT_IN_MODULES))
    if not entries:
        raise UnavailableError(f"The installed {CORE} lists no built-in plugin.", f"Install {CORE} again.")
    version = core.version
    return [
        Plugin(entry.name, CORE, version, is_built_in=True, **_offers(_register(entry.name, entry.load())))
        for entry in entries
    ]


def all_plugins() -> list[Plugin]:
    """Load every plugin that has a prefix."""
    return [load_plugin(name) for name in entry_points()]


@functools.cache
def load_plugin(name: str) -> Plugin:
    """Import the plugin with this prefix, and no other."""
    entries = entry_points()[name]
    owners = sorted((entry.dist.name, entry.dist.version) if entry.dist else (entry.value, "") for entry in entries)
    distribution, version = (", ".join(column) for column in zip(*owners, strict=True))
    try:
        if len(entries) > 1:
            both = " and ".join(owner for owner, _ in owners)
            raise _ContractError(f"{both} each use the prefix {name}; uninstall one")
        # Standard output belongs to results, whatever a plugin prints as it loads.
        with contextlib.redirect_stdout(sys.stderr):
            return Plugin(name, distribution, version, **_offers(_register(name, entries[0].load())))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # noqa: BLE001 (the plugin boundary)
        problem = str(error) if isinstance(error, _ContractError) else describe(error)
        return Plugin(name, distribution, version, problem)


def _register(prefix: str, module: object) -> pluggy.PluginManager:
    declared = getattr(module, "ETX_API", None)
    if declared != hooks.API_VERSION:
        found = "does not set ETX_API" if declared is None else f"sets ETX_API = {declared!r}"
        raise _ContractError(f"it {found}, and this etx needs ETX_API = {hooks.API_VERSION}")
    manager = pluggy.PluginManager("etx")
    manager.register(module, prefix)
    # Only the hooks that the plugin has are declared, since reading all their signatures would slow every listing.
    if own := {name: hook for name, hook in hooks.HOOKS.items() if hasattr(manager.hook, name)}:
        manager.add_hookspecs(types.SimpleNamespace(**own))  # type: ignore[arg-type]
    manager.add_hookcall_monitoring(_announce, lambda *_: None)
    for caller in manager.get_hookcallers(module) or ():
        if caller.name not in hooks.HOOKS and not all(impl.optionalhook for impl in caller.get_hookimpls()):
            raise _ContractError(f"{caller.name} is not a hook. {suggest(caller.name, hooks.HOOKS)}")
        # pluggy 1.6 never passes an argument that has a default, and 1.7 does.
        if defaults := [argument for impl in caller.get_hookimpls() for argument in impl.kwargnames]:
            raise _ContractError(f"the argument {defaults[0]} of {caller.name} has a default; remove it")
    # A helper of the plugin's own may well be called check_model, so that is an error only under --plugin.
    if unmarked := [hook for hook in unmarked_hooks(manager) if not hasattr(hooks.pipeline, hook)]:
        raise _ContractError(f"{unmarked[0]} is not marked with @etx.hookimpl")
    return manager


def unmarked_hooks(manager: pluggy.PluginManager) -> list[str]:
    """List the plugin's functions that have the name of a hook and lack its decorator."""
    named = (
        hook
        for module in manager.get_plugins()
        for hook in hooks.HOOKS
        if inspect.isroutine(getattr(module, hook, None))
    )
    return [hook for hook in named if not _implements(manager, hook)]


def _announce(hook: str, implementations: Sequence[pluggy.HookImpl], arguments: Mapping[str, Any]) -> None:
    for implementation in implementations:
        for listener in listeners:
            listener(implementation.plugin_name, hook, arguments)


def _offers(manager: pluggy.PluginManager) -> dict[str, Any]:
    return {
        "recipes": _listed(manager, "get_supported_recipes", RecipeSpec, "create_recipe"),
        "passes": _listed(manager, "get_supported_passes", PassSpec, "transform_graph"),
        "schemes": tuple(_listed(manager, "get_model_schemes", str, "load_model")),
        "commands": _listed(manager, "get_commands", click.Command),
        "metrics": _listed(manager, "get_supported_metrics", MetricSpec, "compute_metric"),
        "runners": _listed(manager, "get_supported_runners", RunnerSpec, "create_named_runner"),
        "manager": manager,
    }


def _listed(manager: pluggy.PluginManager, hook: str, kind: type, partner: str | None = None) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for item in _call(manager, hook) or ():
        if not isinstance(item, kind):
            raise _ContractError(f"{hook} gave a {type(item).__name__} where a {kind.__name__} belongs")
        name = getattr(item, "name", str(item))
        if name in items:
            raise _ContractError(f"{hook} lists {name} twice")
        items[name] = item
    if items and partner and not _implements(manager, partner):
        raise _ContractError(f"it has {hook} but no {partner}")
    return items


def _implements(manager: pluggy.PluginManager, hook: str) -> bool:
    return hasattr(manager.hook, hook)


def _call(manager: pluggy.PluginManager, hook: str, /, **arguments: Any) -> Any:
    results = getattr(manager.hook, hook)(**arguments) if _implements(manager, hook) else []
    return results[0] if results else None
