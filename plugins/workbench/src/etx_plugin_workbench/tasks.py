"""What workers do."""

from __future__ import annotations

import contextlib
import io
import json
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import etx
from etx_plugin_workbench import rows, search, sensitivity
from etx_plugin_workbench.workers import Outcome, failure


def export(arguments: list[str], path: str | None = None, with_modules: bool = False) -> Outcome:
    draft = etx.Draft(arguments)
    result = draft.export()
    if path:
        result.save(path)
    row = rows.of_manifest(result.manifest) | {"files_read": draft.files_read}
    if with_modules:
        row["modules"] = []
        with contextlib.suppress(etx.EtxError):  # The program stands without its chart.
            row["modules"] = sensitivity.ranking(draft)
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


def rank(arguments: list[str]) -> Outcome:
    draft = etx.Draft(arguments)
    return {"modules": sensitivity.ranking(draft), "samples": len(draft.samples)}


def tune(arguments: list[str], path: str, budget: Mapping[str, Any]) -> Outcome:
    return search.best_of(arguments, Path(path), search.Budget(**budget))


def reduce(arguments: list[str], fault: Outcome, path: str, timeout: float) -> Outcome:
    from etx_plugin_workbench.reduction import reducing

    return reducing.reduce(arguments, fault, Path(path), timeout)


def run(name: str, arguments: Mapping[str, Any]) -> Outcome:
    try:
        return globals()[name](**arguments)
    except etx.EtxError as error:  # Here, where its own cause is still known.
        return failure(error)
