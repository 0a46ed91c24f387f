"""Plan a conformance run, and gather its results."""

from __future__ import annotations

import fnmatch
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import etx
from etx_plugin_devkit import installed
from etx_plugin_devkit.conformance import entry, isolation
from etx_plugin_devkit.conformance.report import Clause, Outcome, Report

_SPECS = "valid specs"
_ISOLATION = "no effect on other plugins"
_PASSES = "passes keep the model's results"
# A new worker imports torch and the backend, which is no case's fault.
_STARTUP_SECONDS = 45

# A job is the name of a function in checks.py, followed by its arguments.
_Job = tuple[Any, ...]


class _FaultyWitnessError(Exception):
    """The other plugin's recipe, whose bytes were watched, has a fault of its own."""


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

    available = [*usable, *(item for item in installed.chosen(prefix, every_recipe, ()) if item["available"])]
    checked = [
        (item["name"], item["stage"], next((r["name"] for r in available if item["name"] in r["passes"]), None))
        for item in every_pass
        if item["name"].startswith(f"{prefix}/") and item["stage"] != "delegate"
    ]
    jobs: list[tuple[str, _Job]] = [(_PASSES, ("pass_keeps_results", *item, chosen)) for item in checked]
    for name in names:
        jobs += [("a fresh recipe on each call", ("fresh", name)), ("bad options refused", ("bad_options", name))]
    jobs += [("same bytes twice", ("same_bytes", name)) for name in (names[-1:] if quick else names)]
    pairs = list(zip(chosen, itertools.cycle(names)) if quick else itertools.product(chosen, names))

    work, notes = [*(job for _, job in jobs), *(("case", *pair) for pair in pairs)], []
    for witness in (*isolation.witnesses(prefix, every_recipe), isolation.EMPTY):
        try:
            trial, *replies = _run(("isolation", witness, prefix, names[:1]), work, timeout, progress)
            break
        except _FaultyWitnessError as fault:
            notes.append(f"{fault}. That is not {prefix}'s fault: run `etx conformance {witness.partition('/')[0]}`.")
    problems = {
        _SPECS: _spec_problems(own, every_recipe, every_pass),
        "torch-free entry module": entry.problems(prefix),
        _ISOLATION: isolation.problems(prefix, trial),
    }
    for (clause, job), reply in zip(jobs, replies, strict=False):
        found = [f"{job[1]}: {reply.cause}"] if isinstance(reply, etx.EtxError) else reply
        problems.setdefault(clause, []).extend(found)
    outcomes = [
        Outcome(case, name, "crashed", reply.cause) if isinstance(reply, etx.EtxError) else Outcome(case, name, *reply)
        for (case, name), reply in zip(pairs, replies[len(jobs) :], strict=True)
    ]
    contract = [Clause(name, not found, " ".join(found[:3])) for name, found in problems.items()]
    return Report(prefix, contract, outcomes, [recipe["name"] for recipe in own if not recipe["available"]], notes)


def _run(trial: _Job, others: Sequence[_Job], timeout: float, progress: Callable[[int, int], None]) -> list[Any]:
    """Return each job's result, or the error that ended it.

    The ``trial`` of isolation goes first, so that it starts in a process that has not imported the plugin. If its
    witness turns out to be faulty, the other jobs are dropped, because they may share a process with that witness.
    """
    results, (_, witness, prefix, _) = {}, trial
    with _pool() as pool:
        for index, result in pool.run([_task(job, timeout) for job in (trial, *others)]):
            results[index] = result
            progress(len(results), 1 + len(others))
            if index == 0 and witness != isolation.EMPTY and isolation.problems(prefix, result):
                _check_witness(witness, result, timeout)
    return [results[index] for index in sorted(results)]


def _check_witness(witness: str, trial: isolation.Checksums | etx.EtxError, timeout: float) -> None:
    with _pool() as pool:
        ((_, control),) = pool.run([_task(("isolation", witness), timeout)])
    if fault := isolation.fault_of_witness(witness, trial, control):
        raise _FaultyWitnessError(fault)


def _pool() -> etx.WorkerPool:
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    return etx.WorkerPool(variables=variables, reuse=True, startup_seconds=_STARTUP_SECONDS)


def _task(job: _Job, timeout: float) -> etx.Task:
    return etx.Task(f"{__package__}.checks:{job[0]}", job[1:], timeout)


def _cases(globs: Sequence[str], quick: bool) -> list[str]:
    from etx_plugin_devkit.conformance.cases import CASES, NOT_QUICK

    globs = [globs] if isinstance(globs, str) else globs
    for glob in globs:
        if not fnmatch.filter(CASES, glob):
            raise etx.UsageError(f"No case matches {glob}.", f"The cases are: {', '.join(CASES)}.")
    if globs:
        return [name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in globs)]
    return [name for name in CASES if not (quick and name in NOT_QUICK)]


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
