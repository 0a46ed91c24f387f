"""The cache's folder: one file for each export, with a checksum, a lock and a limit on the total size."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from etx.errors import UsageError
from etx.program.artifact import ExportResult
from etx.program.saving import sets, turns
from etx.spec.sizes import parse_size

_DEFAULT_LIMIT = "5GB"
# Entries are written atomically, so the lock only saves work, and nobody need wait for a stuck process for ever.
_PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Entry:
    """``read`` has the checksum of each file that the export read besides those in its key.

    ``warnings`` are as the user was shown them.
    """

    result: ExportResult
    read: dict[str, str]
    warnings: list[str] = field(default_factory=list)


def folder() -> Path:
    given = os.environ.get("ETX_CACHE_DIR")
    return (Path(given).expanduser() if given else platformdirs.user_cache_path("etx")).absolute() / "exports"


def limit() -> int:
    try:
        return parse_size(os.environ.get("ETX_CACHE_SIZE", "").strip() or _DEFAULT_LIMIT)
    except UsageError as error:
        raise UsageError(f"ETX_CACHE_SIZE: {error.cause}", error.remedy) from None


def entries() -> dict[Path, os.stat_result]:
    """Least recently used first. Nothing else in the folder is counted or removed."""
    found = {}
    for path in folder().glob("*.entry"):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))


def get(key: str) -> Entry | None:
    """None also for a damaged entry, which the export that follows replaces."""
    path = folder() / f"{key}.entry"
    try:
        with path.open("rb") as file:
            checksum, header, buffer = file.readline(), file.readline(), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, header, buffer):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    fields = json.loads(header)
    files = {name: base64.b64decode(text) for name, text in fields.get("files", {}).items()}
    return Entry(ExportResult(buffer, fields["manifest"], files=files), fields["read"], fields.get("warnings", []))


def put(key: str, entry: Entry) -> None:
    files = {name: base64.b64encode(content).decode() for name, content in entry.result.files.items()}
    fields = {"manifest": entry.result.manifest, "read": entry.read, "files": files, "warnings": entry.warnings}
    header = json.dumps(fields).encode() + b"\n"
    content = b"".join((_checksum(key, header, entry.result.buffer), header, entry.result.buffer))
    if len(content) <= limit():
        path = folder() / f"{key}.entry"
        sets.save(path, lambda: {path.name: content})
    shrink(limit())


def _checksum(key: str, header: bytes, buffer: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + header)
    digest.update(buffer)
    return digest.hexdigest().encode() + b"\n"


def shrink(size: int) -> None:
    found = entries()
    total = sum(status.st_size for status in found.values())
    for path, status in found.items():
        if total > size or not size:
            path.unlink(missing_ok=True)
            total -= status.st_size
    turns.tidy(folder())
    for path in folder().glob("[!.]*.lock"):  # Left by a process that was killed.
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > 2 * _PATIENCE_SECONDS:
                path.unlink()


@contextlib.contextmanager
def locked(key: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Held while an entry is built, so that others who want the same one wait and then find it."""
    import filelock

    lock = filelock.FileLock(folder() / f"{key}.lock")
    with contextlib.suppress(OSError, NotImplementedError):  # A timeout, or a folder that cannot be locked.
        folder().mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            waiting()
            lock.acquire(timeout=_PATIENCE_SECONDS)
    try:
        yield
    finally:
        lock.release()
