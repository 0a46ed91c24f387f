"""What an earlier run made, so that this one does only what is missing or changed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import etx
from etx_plugin_workbench import rows
from etx_plugin_workbench.batch import files, paths
from etx_plugin_workbench.batch.config import Batch, Job


class State:
    """One record for each job, written as it ends. A record that is lost or damaged only costs its export."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._checksum = functools.cache(lambda name: files.checksum(batch.folder / name))

    def path(self, job: Job) -> Path:
        return self._batch.output / f"{job.name}.pte"

    def _record(self, job: Job) -> Path:
        return self._batch.output / ".etx-batch" / f"{job.name}.json"

    def key(self, job: Job, needed: Sequence[str]) -> str:
        tools = None
        with contextlib.suppress(etx.UnavailableError):
            tools = etx.Draft(job.arguments).fingerprint
        parts = [job.arguments, job.max_size, tools, {name: self._checksum(name) for name in needed}]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _outputs(self, job: Job) -> list[str | None]:
        program = self.path(job)
        beside = sorted(Path(f"{program}.files").glob("[!.]*"))
        return [files.checksum(path) for path in (program, Path(f"{program}.json"), *beside)]

    def unchanged(self, job: Job, key: str) -> rows.Row | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            record = json.loads(self._record(job).read_bytes())
            if (record["key"], record["outputs"]) == (key, self._outputs(job)):
                if all(self._checksum(name) == checksum for name, checksum in record["read"].items()):
                    return dict(record["row"])
        return None

    def keep(self, job: Job, key: str, row: rows.Row, read: dict[str, str]) -> None:
        read = {paths.relative(name, self._batch.folder): value for name, value in read.items()}
        record, text = (
            self._record(job),
            json.dumps({"key": key, "outputs": self._outputs(job), "read": read, "row": row}),
        )
        etx.save_folder(record.parent, lambda: {record.name: text})
