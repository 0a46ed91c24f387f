"""A worker's side: the tasks, and the loop that takes them."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import os
import queue
import runpy
import sys
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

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
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            runpy.run_module("etx", run_name="__main__")
        except SystemExit as end:
            if end.code:
                return failure(" ".join(err.getvalue().split()).removeprefix("error: "), "", int(end.code))
    return json.loads(out.getvalue())


def rank(arguments: list[str]) -> Outcome:
    draft = etx.Draft(arguments)
    return {"modules": sensitivity.ranking(draft), "samples": len(draft.samples)}


def tune(arguments: list[str], path: str, budget: Mapping[str, Any]) -> Outcome:
    return search.best_of(arguments, Path(path), search.Budget(**budget))


def reduce(arguments: list[str], fault: Outcome, path: str, timeout: float) -> Outcome:
    from etx_plugin_workbench import reducing

    return reducing.reduce(arguments, fault, Path(path), timeout)


def serve(reply: str) -> None:
    gc.set_threshold(200_000)  # The imports make millions of objects, and no garbage.
    warnings.simplefilter("ignore")
    lines: queue.Queue[bytes] = queue.Queue()
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_listen, args=(requests, lines), daemon=True).start()
    while True:
        name, arguments = json.loads(lines.get())
        try:
            outcome = globals()[name](**arguments)
        except etx.EtxError as error:
            outcome = rows.of_error(error)
        except Exception as error:  # noqa: BLE001 (the process boundary)
            outcome = failure(f"Unexpected error: {type(error).__name__}: {str(error)[:300]}", "Report it.")
        sys.stdout.flush()
        Path(f"{reply}.new").write_text(json.dumps(outcome))
        os.replace(f"{reply}.new", reply)


def _listen(requests: Any, lines: queue.Queue[bytes]) -> None:
    """The pipe ends when whoever wanted the result has gone, even by a kill. The work then ends too."""
    for line in requests:
        lines.put(line)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
