"""Decide which plugins take part in an export, and call their hooks in order.

The active plugins are the built-ins, the owners of the recipe, the passes and the model, and those that the user names.
No other plugin is asked, so installing one never changes an export.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from etx.errors import UnavailableError, UsageError, suggest
from etx.registry import discovery
from etx.registry.discovery import Plugin

_T = TypeVar("_T")


@dataclass(frozen=True)
class ActivePlugins:
    """The plugins of one export. ``chosen`` holds those that are not built in."""

    chosen: tuple[Plugin, ...] = ()

    @classmethod
    def of(cls, names: Iterable[str], owners: Iterable[Plugin | None]) -> ActivePlugins:
        """Take the plugins that the user has named, and then the ``owners``, each once."""
        plugins = [*map(_named, names), *owners]
        return cls(tuple({plugin.name: plugin for plugin in plugins if plugin and not plugin.is_built_in}.values()))

    def implementing(self, hook: str) -> list[Plugin]:
        """List the plugins that have ``hook``: the built-ins last, unless one says ``tryfirst`` or ``trylast``."""
        found = [
            (implementation.trylast - implementation.tryfirst, plugin)
            for plugin in (*self.chosen, *discovery.built_in_plugins())
            for implementation in plugin.implementations(hook)[:1]
        ]
        return [plugin for _, plugin in sorted(found, key=lambda item: item[0])]

    def answers(self, hook: str, /, **arguments: Any) -> list[Any]:
        """Call every implementation, and return the results that are not None."""
        return list(self._answers(hook, arguments))

    def first_answer(self, hook: str, /, **arguments: Any) -> Any:
        """Call implementations until one returns something other than None."""
        return next(self._answers(hook, arguments), None)

    def wrap(self, hook: str, step: Callable[[], _T], /, **arguments: Any) -> _T:
        """Run ``step`` inside every implementation. Each is given the ones after it as ``proceed``."""
        for plugin in reversed(self.implementing(hook)):
            step = functools.partial(_wrapped, plugin, hook, proceed=step, **arguments)
        return step()

    @contextlib.contextmanager
    def scope(self, hook: str, /, **arguments: Any) -> Iterator[None]:
        """Enter the context manager that each implementation returns."""
        with contextlib.ExitStack() as stack:
            for plugin in self.implementing(hook):
                if (manager := plugin.call(hook, **arguments)) is not None:
                    with plugin.blamed(hook):
                        stack.enter_context(manager)
            yield

    def _answers(self, hook: str, arguments: dict[str, Any]) -> Iterator[Any]:
        results = (plugin.call(hook, **arguments) for plugin in self.implementing(hook))
        return (result for result in results if result is not None)


def _wrapped(plugin: Plugin, hook: str, /, **arguments: Any) -> Any:
    if (result := plugin.call(hook, **arguments)) is None:
        with plugin.blamed(hook):
            raise TypeError("it returned None in the place of the result of proceed()")
    return result


def _named(name: str) -> Plugin:
    if name not in discovery.entry_points():
        for plugin in discovery.built_in_plugins():
            if plugin.name == name:
                return plugin
        remedy = suggest(str(name), discovery.entry_points(), "`etx plugins` lists what is installed.")
        raise UnavailableError(f"No plugin named {name} is installed.", remedy, code="missing-plugin")
    plugin = discovery.load_plugin(name)
    unmarked = [f"{hook} is not marked with @etx.hookimpl" for hook in discovery.unmarked_hooks(plugin.manager)]
    if problem := plugin.problem or "; ".join(unmarked):
        raise UnavailableError(
            f"The plugin {name} was set aside: {problem}",
            f"Repair or reinstall {plugin.distribution}.",
            code="plugin-set-aside",
        )
    return plugin


def scheme_owner(model: object) -> Plugin | None:
    """Return the plugin that loads ``model``, if that is a MODEL string with a plugin's scheme."""
    if not isinstance(model, str) or not (match := re.match(r"([\w-]+):", model)):
        return None
    for load in (discovery.built_in_plugins, discovery.all_plugins):
        owners = [plugin for plugin in load() if match[1] in plugin.schemes]
        if len(owners) > 1:
            both = " and ".join(plugin.distribution for plugin in owners)
            raise UsageError(f"{both} each load {match[1]}: models.", "Uninstall one.", code="plugin-conflict")
        if owners:
            return owners[0]
    return None


def installed_owners(manifest: Mapping[str, Any] | None) -> list[Plugin]:
    """Return the plugins of a saved program's recipe and passes, as far as they are installed."""
    prefixes = [name.partition("/")[0] for name in (manifest["recipe"], *manifest["passes"])] if manifest else []
    return [discovery.load_plugin(prefix) for prefix in prefixes if prefix in discovery.entry_points()]
