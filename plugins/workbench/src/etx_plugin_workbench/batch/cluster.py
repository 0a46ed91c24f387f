"""Run jobs on a Dask cluster that shares no file system with this machine."""

from __future__ import annotations

import dataclasses
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import etx
from etx_plugin_workbench import workers
from etx_plugin_workbench.workers import Outcome, Task

_CONNECT_SECONDS = 10
# How long a cluster may have no worker before the jobs that wait are given up.
_EMPTY_SECONDS = 120


def remotely(task: Task, contents: Mapping[str, bytes]) -> tuple[Outcome, dict[str, bytes]]:
    """On a Dask worker: unpack the files, and export in a child, whose crash is not the worker's."""
    with tempfile.TemporaryDirectory(prefix="etx-") as root:
        # Deep enough for every path that leads out of the batch's folder.
        depth = max((Path(name).parts.count("..") for name in contents), default=0)
        folder = Path(root, "inputs", *["_"] * depth).resolve()
        folder.mkdir(parents=True)
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        arguments = {**task.arguments, "path": os.path.join(root, "out.pte")}
        ((_, outcome),) = workers.run_all([dataclasses.replace(task, arguments=arguments, folder=str(folder))])
        read = {os.path.relpath(name, folder): value for name, value in outcome.get("files_read", {}).items()}
        outcome["files_read"] = {name: value for name, value in read.items() if name in contents}
        if outcome.get("exit_code") == 2:
            outcome["remedy"] += " If it needs a file that was not sent to the cluster, list that under files."
        return outcome, {path.name.removeprefix("out.pte"): path.read_bytes() for path in Path(root).glob("out.pte*")}


def connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise etx.UnavailableError(
            "--scheduler needs Dask, which is not installed.", "Install etx-plugin-workbench with its extra, [dask]."
        ) from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise etx.UsageError(
            f"No Dask scheduler answers at {address}: {error}.", "Give its address, as in tcp://host:8786."
        ) from None


def run_all(client: Any, tasks: Sequence[Task], needed: Sequence[Sequence[str]]) -> Iterator[tuple[int, Outcome]]:
    """As ``workers.run_all``. Dask itself starts a lost worker's job again on another."""
    waiting, running, staffed = list(range(len(tasks))), dict[int, Any](), time.monotonic()
    while waiting or running:
        try:
            if client.status != "running":
                raise OSError("the connection was closed")
            places = sum(client.nthreads().values())
            staffed = time.monotonic() if places else staffed
            if time.monotonic() - staffed > _EMPTY_SECONDS:
                raise OSError(f"it has had no worker for {_EMPTY_SECONDS} seconds")
            # Only as many as can run are sent, so that the files of a whole fleet are never in memory at once.
            while waiting and len(running) < places:
                task = tasks[waiting[0]]
                contents = {name: Path(task.folder or "", name).read_bytes() for name in needed[waiting[0]]}
                running[waiting[0]] = client.submit(remotely, task, contents, pure=False)
                del waiting[0]
        except Exception as error:  # noqa: BLE001 (the process boundary)
            lost = _lost(f"The cluster cannot be used: {error}.", "Run the batch again to do the rest.")
            yield from ((index, lost) for index in (*running, *waiting))
            return
        time.sleep(0.25)
        for index in [index for index, future in running.items() if future.done()]:
            yield index, _collected(running.pop(index), tasks[index])


def _lost(cause: str, remedy: str) -> Outcome:
    return workers.failure(etx.RunError(cause, remedy, code="workbench/cluster-failed"))


def _collected(future: Any, task: Task) -> Outcome:
    try:
        outcome, outputs = future.result(timeout=task.timeout)
    except Exception as error:  # noqa: BLE001 (the process boundary)
        reason = f"The cluster lost the job: {type(error).__name__}: {str(error)[:200]}"
        return _lost(reason, "Its workers need etx, this plugin and the backends, in the same versions.")
    for suffix, content in outputs.items():
        Path(task.arguments["path"] + suffix).write_bytes(content)
    return outcome
