"""What workers do."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import json
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import etx
from etx_plugin_workbench import rows, sensitivity
from etx_plugin_workbench.tuning import outlook, search
from etx_plugin_workbench.tuning.budget import Budget
from etx_plugin_workbench.tuning.ladder import Search
from etx_plugin_workbench.workers import Outcome, failure

# The draft whose capture this worker's surveys share.
_surveyed: list[etx.Draft] = []
_UNWATCHED = etx.Progress(lambda step: None)


def export(
    arguments: list[str], path: str | None = None, with_modules: bool = False, progress: etx.Progress = _UNWATCHED
) -> Outcome:
    draft = etx.Draft(arguments, progress=progress)
    result = draft.export()
    if path:
        result.save(path)
    row = rows.of_manifest(result.manifest) | {"files_read": draft.files_read}
    if with_modules:
        row["modules"] = []
        with contextlib.suppress(etx.EtxError):  # The program stands without its chart.
            row["modules"] = sensitivity.ranking(draft, progress)
    return row


def bench(path: str) -> Outcome:
    """``etx bench``, in this process."""
    sys.argv = ["etx", "bench", path, "--seconds", "0.75", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        runpy.run_module("etx", run_name="__main__")
    printed = json.loads(out.getvalue())
    if error := printed.get("error"):
        kind = etx.UnavailableError if error["code"] in ("no-runner", "unavailable") else etx.RunError
        raise kind(error["cause"], error["remedy"], code=error["code"])
    return printed


def rank(arguments: list[str], progress: etx.Progress = _UNWATCHED) -> Outcome:
    draft = etx.Draft(arguments, progress=progress)
    return {"modules": sensitivity.ranking(draft, progress), "samples": len(draft.samples)}


def survey(arguments: list[str], budget: Mapping[str, Any], progress: etx.Progress) -> Outcome:
    limits = Budget(**budget)
    gc.collect()  # Graphs are cycles, and those of the task before hold its weights.
    if not _surveyed:
        _surveyed.append(etx.Draft(arguments, hold_out=limits.limits_error))
    return dict(outlook.survey(_surveyed[0], arguments, limits, progress))


def tune(
    arguments: list[str],
    path: str,
    budget: Mapping[str, Any],
    unfitted: Mapping[str, Any] | None,
    rivals: str,
    progress: etx.Progress,
) -> Outcome:
    """``rivals`` is a file that is rewritten as other searches end."""
    _surveyed.clear()
    gc.collect()
    given = Search(Budget(**budget), lambda: json.loads(Path(rivals).read_text()), progress)
    return search.best_of(given, arguments, Path(path), unfitted)


def reduce(arguments: list[str], fault: Outcome, path: str, timeout: float) -> Outcome:
    from etx_plugin_workbench.reduction import reducing

    return reducing.reduce(arguments, fault, Path(path), timeout)


def run(name: str, arguments: Mapping[str, Any], step_file: Path | None = None) -> Outcome:
    """With a ``step_file``, the task keeps the name of its recipe and of its step there."""
    if step_file:
        progress = etx.Progress(functools.partial(_write_step, step_file, arguments["arguments"][2]))
        arguments = {**arguments, "progress": progress}
    try:
        return globals()[name](**arguments)
    except etx.EtxError as error:  # Here, where its own cause is still known.
        return failure(error)


def _write_step(path: Path, recipe: str, step: str) -> None:
    with contextlib.suppress(OSError):
        new = path.with_suffix(".new")
        new.write_text(f"{recipe.rpartition('/')[2]}: {step}", encoding="utf-8", errors="replace")
        new.replace(path)
