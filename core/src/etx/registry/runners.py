"""Resolve a runner's name to the plugin that owns it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from etx.errors import RunError
from etx.registry import catalog, discovery
from etx.registry.discovery import Plugin
from etx.spec.options import parse_options
from etx.spec.records import Check, Options, Runner, RunnerSpec


@dataclass(frozen=True)
class RunnerEntry:
    name: str
    plugin: Plugin
    spec: RunnerSpec

    def checks(self, options: Options | None = None) -> list[Check]:
        """Check what the runner needs on this machine, with ``options`` or else with its defaults."""
        return catalog.checks_of(self.name, self.plugin, "check_runner", self.spec, options)

    def checked_options(self, given: Mapping[str, Any]) -> Options:
        """Validate the options and return them. Raise if the runner is not available with these options."""
        options = parse_options(self.name, self.spec.options, given, listing="runners")
        catalog.require(self.name, self.checks(options))
        return options

    def create(self, given: Mapping[str, Any], progress: Callable[[str], None]) -> Runner:
        options = self.checked_options(given)
        runner = self.plugin.call(
            "create_named_runner", RunError, name=self.spec.name, options=options, progress=progress
        )
        if not isinstance(runner, Runner):
            raise RunError(
                f"create_named_runner gave a {type(runner).__name__} for {self.name}, not an etx.Runner.",
                f"Report this to the makers of {self.plugin.distribution}.",
                code="plugin-failed",
            )
        return replace(runner, name=self.name)


# This is the core's own runner, which the ``runtime`` package creates.
HOST = RunnerEntry(
    "executorch",
    Plugin("etx", "etx-core", ""),
    RunnerSpec("executorch", "This machine, on the runtime that pip installed, in Python"),
)


def all_runners() -> list[RunnerEntry]:
    return [HOST, *(entry for plugin in discovery.all_plugins() for entry in _runners_of(plugin))]


def find_runner(name: str) -> RunnerEntry:
    prefix = name.partition("/")[0]
    offered = _runners_of(discovery.load_plugin(prefix)) if prefix in discovery.entry_points() else []
    if found := next((entry for entry in (HOST, *offered) if entry.name == name), None):
        return found
    raise catalog.unknown("runner", name, [entry.name for entry in all_runners()])


def _runners_of(plugin: Plugin) -> list[RunnerEntry]:
    return [RunnerEntry(f"{plugin.name}/{name}", plugin, spec) for name, spec in plugin.runners.items()]
