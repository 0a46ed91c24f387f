"""Choose the runner of a program: the one that the user names, else its recipe's, else the host's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from etx.errors import RunError, UnavailableError, UsageError, boundary
from etx.program import stored_options
from etx.progress.display import Progress
from etx.registry import catalog, discovery, runners, versions
from etx.spec.records import Runner


def get_runner(name: str, /, **options: Any) -> Runner:
    """Return the runner with this full name, ready for use. Some runners are built the first time they are used."""
    with Progress() as progress:
        return _create_runner(name, options, progress)


def named(choice: Any, options: Mapping[str, Any], progress: Callable[[str], None]) -> Runner | None:
    """Return the runner that the user chose by name or as an object, or None if the user chose none."""
    if isinstance(choice, str):
        return _create_runner(choice, options, progress)
    if not isinstance(choice, Runner | None):
        raise UsageError(
            f"The runner is a {type(choice).__name__}.", "Give its name, or an etx.Runner.", code="unknown-runner"
        )
    return choice


def _create_runner(name: str, options: Mapping[str, Any], progress: Callable[[str], None]) -> Runner:
    if (entry := runners.find_runner(name)) is not runners.HOST:
        return entry.create(options, progress)
    entry.checked_options(options)
    catalog.require("ExecuTorch", versions.checks())
    return runner_for(None)


def runner_for(manifest: Mapping[str, Any] | None) -> Runner:
    """Return the runner of the plugin that exported a saved program, or else the host's runner."""
    from etx.runtime import host

    if manifest is None:
        return host.runner()
    prefix, _, name = manifest["recipe"].partition("/")
    if prefix in discovery.entry_points() and name in (plugin := discovery.load_plugin(prefix)).recipes:
        model = plugin.recipes[name].options
        given = stored_options.of_recipe(manifest["options"])
        stored = {key: value for key, value in given.items() if key in model.model_fields}
        # The options are not validated again, because that may need a tool that only the exporting machine had.
        options = model.model_construct(**stored)
        if runner := plugin.call("create_runner", RunError, name=name, options=options, context=None):
            return runner
    return host.runner(manifest["backends"], manifest["operators"])


def chosen(named: Runner | None, own: Callable[[], Runner], program: bytes) -> Runner:
    """Return the user's runner, else the recipe's ``own``. If both run on the host, the recipe's note is kept."""
    if named is None:
        return own()
    if named.is_host and (usual := own()).is_host:
        return replace(named, note=f"{named.note} {note_of(usual, program)}".strip())
    return named


def load_all(
    runner: Runner, program: bytes, names: Sequence[str], shares_state: bool
) -> Iterator[Callable[[list[Any]], Sequence[Any]]]:
    """Yield each method as soon as it is loaded, so that the caller can close it if the next one fails to load."""
    if runner.load_all:
        return map(runner.load_all(program, names, shares_state).__getitem__, names)
    if shares_state:
        raise UnavailableError(
            f"The methods share state, and the runner {runner.name} loads each on its own.",
            "Check the program on the device, or pass that state as an input and an output.",
            code="no-runner",
        )
    return (runner.load(program, name) for name in names)


def note_of(runner: Runner, program: bytes) -> str:
    with boundary(f"The runner {runner.name} failed", kind=RunError, code="plugin-failed"):
        return " ".join(filter(None, [runner.note, runner.note_for and runner.note_for(program)]))
