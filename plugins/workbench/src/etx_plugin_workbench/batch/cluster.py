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
from etx_plugin_workbench import display, workers
from etx_plugin_workbench.batch import paths, slots
from etx_plugin_workbench.workers import Outcome, Task

_CONNECT_SECONDS = 10
# How long a cluster may have no worker before the jobs that wait are given up. An adaptive one may be in a queue.
_EMPTY_MINUTES = 30
# Jobs are sent before a worker is free for them, because an adaptive cluster grows by what waits. These bound that.
_QUEUED_JOBS, _QUEUED_BYTES = 100, 250_000_000
# How long a job waits for a slot before the scheduler may give it to another worker.
_PATIENCE_SECONDS = 5

# By a worker's address, since one process may hold several.
_slots: dict[str, slots.Slots] = {}


def remotely(task: Task, contents: Mapping[str, bytes]) -> tuple[Outcome, dict[str, bytes]]:
    """On a Dask worker. A job that outgrows its share of the worker's memory runs again, alone."""
    import distributed.system

    worker = distributed.get_worker()
    memory = worker.memory_manager.memory_limit or distributed.system.MEMORY_LIMIT
    own = _slots.setdefault(worker.address, slots.Slots(worker.state.nthreads, memory))
    with own.one(_PATIENCE_SECONDS) as has_slot:
        if not has_slot:
            raise distributed.Reschedule
        outcome, outputs = _unpacked(task, contents, own.share if own.count > 1 else None)
    if own.count > 1 and outcome.get("code") == "out-of-memory":
        with own.all():
            return _unpacked(task, contents, None)
    return outcome, outputs


def _unpacked(task: Task, contents: Mapping[str, bytes], memory: int | None) -> tuple[Outcome, dict[str, bytes]]:
    """Unpack the files, and export in a child, whose crash is not the worker's."""
    if outside := [name for name in contents if Path(name).anchor]:
        return _lost(f"{outside[0]} is not on the drive of the batch's file.", "Move it there."), {}
    with tempfile.TemporaryDirectory(prefix="etx-") as root:
        # Deep enough for every path that leads out of the batch's folder.
        depth = max((Path(name).parts.count("..") for name in contents), default=0)
        folder = Path(root, "inputs", *["_"] * depth).resolve()
        folder.mkdir(parents=True)
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        arguments = {**task.arguments, "path": os.path.join(root, "out.pte")}
        here = dataclasses.replace(task, arguments=arguments, folder=str(folder))
        ((_, outcome),) = workers.run_all([here], memory=memory)
        read = {paths.relative(name, folder): value for name, value in outcome.get("files_read", {}).items()}
        outcome["files_read"] = {name: value for name, value in read.items() if name in contents}
        if outcome.get("exit_code") == 2:
            outcome["remedy"] += " If it needs a file that was not sent to the cluster, list that under files."
        made = filter(Path.is_file, [*Path(root).glob("out.pte*"), *Path(root).glob("out.pte.files/*")])
        return outcome, {paths.relative(path, Path(root)).removeprefix("out.pte"): path.read_bytes() for path in made}


def connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise etx.UnavailableError(
            "--scheduler needs Dask, which is not installed.", 'Run: pip install "./plugins/workbench[dask]"'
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
    sent: dict[int, int] = {}
    while waiting or running:
        try:
            if client.status != "running":
                raise OSError("the connection was closed")
            places = _places(client)
            if not places and not sent:
                display.say("The cluster has no worker yet. The jobs are queued.")
            staffed = time.monotonic() if places else staffed
            if time.monotonic() - staffed > _EMPTY_MINUTES * 60:
                raise OSError(f"it has had no worker for {_EMPTY_MINUTES} minutes")
            while waiting and _has_room([sent[index] for index in running][places:]):
                task = tasks[waiting[0]]
                contents = {name: Path(task.folder or "", name).read_bytes() for name in needed[waiting[0]]}
                running[waiting[0]] = client.submit(remotely, task, contents, pure=False)
                sent[waiting.pop(0)] = sum(map(len, contents.values()))
        except Exception as error:  # noqa: BLE001 (the process boundary)
            lost = _lost(f"The cluster cannot be used: {error}.", "Run the batch again to do the rest.")
            yield from ((index, lost) for index in (*running, *waiting))
            return
        time.sleep(0.25)
        for index in [index for index, future in running.items() if future.done()]:
            yield index, _collected(running.pop(index), tasks[index])


def _places(client: Any) -> int:
    """No worker runs more than this, though one with little memory runs fewer."""
    return sum(min(threads, slots.MOST) for threads in client.nthreads().values())


def _has_room(queued: Sequence[int]) -> bool:
    """The files of a whole fleet are never in memory at once."""
    return len(queued) < _QUEUED_JOBS and sum(queued) < _QUEUED_BYTES


def _lost(cause: str, remedy: str) -> Outcome:
    return workers.failure(etx.RunError(cause, remedy, code="workbench/cluster-failed"))


def _collected(future: Any, task: Task) -> Outcome:
    try:
        outcome, outputs = future.result(timeout=task.timeout)
    except Exception as error:  # noqa: BLE001 (the process boundary)
        reason = f"The cluster lost the job: {type(error).__name__}: {str(error)[:200]}"
        return _lost(reason, "Its workers need etx, this plugin and the backends, in the same versions.")
    for suffix, content in outputs.items():
        path = Path(task.arguments["path"] + suffix)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return outcome
