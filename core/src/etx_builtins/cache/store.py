"""Store each cached export as one file with a checksum, and keep the folder within its size limit."""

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
# Entries are written atomically, so the lock only saves work. Nobody needs to wait for ever for a stuck process.
_LOCK_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Entry:
    """A cached export.

    ``read`` holds the checksum of each file that the export read and that its key does not cover. ``warnings`` holds
    the warnings as they were shown to the user.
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
    """Return the cache's entries, least recently used first. Other files in the folder are never counted or removed."""
    found = {}
    for path in folder().glob("*.entry"):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime_ns))


def get(key: str) -> Entry | None:
    """Return the entry for ``key``, or None if it is missing or damaged. The next export replaces a damaged entry."""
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
    """Store the entry unless it alone exceeds the size limit, and shrink the cache to that limit."""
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
    """Remove the least recently used entries until the rest take at most ``size`` bytes."""
    found = entries()
    total = sum(status.st_size for status in found.values())
    for path, status in found.items():
        if total > size or not size:
            path.unlink(missing_ok=True)
            total -= status.st_size
    turns.tidy(folder())
    for path in folder().glob("[!.]*.lock"):  # A process that was killed leaves its lock behind.
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > 2 * _LOCK_TIMEOUT_SECONDS:
                path.unlink()


@contextlib.contextmanager
def locked(key: str, waiting: Callable[[], None]) -> Iterator[None]:
    """Hold a lock while an entry is built, so that other processes that want the same entry wait and then find it.

    ``waiting`` is called if another process holds the lock.
    """
    import filelock

    lock = filelock.FileLock(folder() / f"{key}.lock")
    with contextlib.suppress(OSError, NotImplementedError):  # The wait timed out, or the folder cannot be locked.
        folder().mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            waiting()
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        lock.release()
