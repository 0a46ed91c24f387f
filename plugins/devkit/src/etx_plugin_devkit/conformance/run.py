"""Plan a conformance run, and gather its results."""

from __future__ import annotations

import fnmatch
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import etx
from etx_plugin_devkit import installed
from etx_plugin_devkit.conformance import entry
from etx_plugin_devkit.conformance.report import Clause, Outcome, Report

_SPECS = "valid specs"
_ISOLATION = "no effect on other plugins"
_PASSES = "passes keep the model's results"
# A new worker imports torch and the backend, which is no case's fault.
_STARTUP_SECONDS = 45

# The name of a function in checks.py, and its arguments.
_Job = tuple[Any, ...]


def check_conformance(
    plugin: str,
    recipes: Sequence[str] = (),
    *,
    cases: Sequence[str] = (),
    quick: bool = False,
    timeout: float = 120,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """Check an installed plugin: all of its recipes and cases, or those named (cases by globs).

    With ``quick``, most cases run, each on one recipe in turn. A case that takes ``timeout`` seconds has crashed.
    """
    described = installed.plugin(plugin)
    prefix = described["name"]
    if described["status"] != "ok":
        return Report(prefix, [Clause(_SPECS, False, described["reason"])])
    every_recipe, every_pass = installed.listing("recipes"), installed.listing("passes")
    own = installed.chosen(prefix, every_recipe, recipes)
    usable = [recipe for recipe in own if recipe["available"]]
    names, chosen = [recipe["name"] for recipe in usable], _cases(cases, quick)

    # The first job starts in a process that has not imported the plugin yet.
    jobs: list[tuple[str, _Job]] = [(_ISOLATION, ("isolation", prefix, names[:1], _another(prefix, every_recipe)))]
    available = [*usable, *(item for item in installed.chosen(prefix, every_recipe, ()) if item["available"])]
    checked = [
        (item["name"], item["stage"], next((r["name"] for r in available if item["name"] in r["passes"]), None))
        for item in every_pass
        if item["name"].startswith(f"{prefix}/") and item["stage"] != "delegate" and not item.get("alias_of")
    ]
    jobs += [(_PASSES, ("pass_keeps_results", *item, chosen)) for item in checked]
    for name in names:
        jobs += [("a fresh recipe on each call", ("fresh", name)), ("bad options refused", ("bad_options", name))]
    jobs += [("same bytes twice", ("same_bytes", name)) for name in (names[-1:] if quick else names)]
    pairs = list(zip(chosen, itertools.cycle(names)) if quick else itertools.product(chosen, names))

    replies = _run([*(job for _, job in jobs), *(("case", *pair) for pair in pairs)], timeout, progress)
    problems = {
        _SPECS: _spec_problems(own, every_recipe, every_pass),
        "torch-free entry module": entry.problems(prefix),
    }
    for (clause, job), reply in zip(jobs, replies, strict=False):
        found = [f"{job[1]}: {reply.cause}"] if isinstance(reply, etx.EtxError) else reply
        problems.setdefault(clause, []).extend(found)
    outcomes = [
        Outcome(case, name, "crashed", reply.cause) if isinstance(reply, etx.EtxError) else Outcome(case, name, *reply)
        for (case, name), reply in zip(pairs, replies[len(jobs) :], strict=True)
    ]
    contract = [Clause(name, not found, " ".join(found[:3])) for name, found in problems.items()]
    return Report(prefix, contract, outcomes, [recipe["name"] for recipe in own if not recipe["available"]])


def _run(jobs: Sequence[_Job], timeout: float, progress: Callable[[int, int], None]) -> list[Any]:
    """Each job's result, or the error that ended it."""
    tasks = [etx.Task(f"{__package__}.checks:{name}", arguments, timeout) for name, *arguments in jobs]
    variables, results = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}, {}
    with etx.WorkerPool(variables=variables, reuse=True, startup_seconds=_STARTUP_SECONDS) as pool:
        for index, result in pool.run(tasks):
            results[index] = result
            progress(len(results), len(jobs))
    return [results[index] for index in range(len(jobs))]


def _cases(globs: Sequence[str], quick: bool) -> list[str]:
    from etx_plugin_devkit.conformance.cases import CASES, NOT_QUICK

    globs = [globs] if isinstance(globs, str) else globs
    for glob in globs:
        if not fnmatch.filter(CASES, glob):
            raise etx.UsageError(f"No case matches {glob}.", f"The cases are: {', '.join(CASES)}.")
    if globs:
        return [name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in globs)]
    return [name for name in CASES if not (quick and name in NOT_QUICK)]


def _another(prefix: str, recipes: Sequence[dict[str, Any]]) -> str | None:
    """A recipe of another plugin, a plain float one if there is any."""
    others = [item["name"] for item in recipes if item["available"] and not item["name"].startswith(f"{prefix}/")]
    return min(others, key=lambda name: not name.endswith("/fp32"), default=None)


def _spec_problems(
    own: Sequence[dict[str, Any]], recipes: Sequence[dict[str, Any]], passes: Sequence[dict[str, Any]]
) -> list[str]:
    known = {item["name"] for item in passes}
    aliases = [alias for recipe in recipes for alias in recipe["aliases"]]
    problems = []
    for recipe in own:
        name = recipe["name"]
        problems += [f"{name} has no summary."] * (not str(recipe["summary"]).strip())
        problems += [
            f"{name} names the pass {item}, which does not exist." for item in recipe["passes"] if item not in known
        ]
        problems += [
            f"The alias {alias} is not {name}'s alone." for alias in recipe["aliases"] if aliases.count(alias) > 1
        ]
    return problems
