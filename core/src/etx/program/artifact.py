"""The result of an export, and saving it so that a failure leaves the old files whole."""

from __future__ import annotations

import contextlib
import html
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etx.errors import ExportError, UsageError
from etx.program import manifest as manifests
from etx.program import scratch, side_files, summary


@dataclass(frozen=True)
class ExportResult:
    """A program's bytes and its manifest, a dict of JSON values, and its side files by name."""

    buffer: bytes = field(repr=False)
    manifest: dict[str, Any]
    _debug_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False, kw_only=True)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> ExportResult:
        """What ``save`` wrote, checked against its manifest."""
        buffer, manifest = manifests.read_artifact(Path(path))
        if manifest is None:
            missing = manifests.path_for(Path(path))
            raise UsageError(
                f"{path} has no manifest: {missing} is missing.", "Keep the two together.", code="no-manifest"
            )
        return cls(buffer, manifest, files=side_files.read_all(Path(path), manifest))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the program to ``path`` with its manifest and side files, all or none, making folders as needed."""
        target, names = Path(path), self.manifest.get("files") or {}
        folder, stale = side_files.folder_for(target), side_files.listed_in(manifests.path_for(target))
        side_files.check_names(names)
        beside = {folder / name: side_files.checked(name, self.files.get(name), self.manifest, name) for name in names}
        text = manifests.to_text(self.manifest).encode()
        write_files({target: self.buffer, **beside, manifests.path_for(target): text})
        with contextlib.suppress(OSError):  # Those of the export that this one replaces would pass for its own.
            for name in set(stale) - set(names):
                (folder / name).unlink(missing_ok=True)
            if stale and not names:
                folder.rmdir()
        if self._debug_files:
            write_debug_folder(target, self._debug_files)
        return target

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        """In IPython and notebooks, the summary that ``etx export`` prints."""
        headline = summary.headline(self.manifest)
        rows = [*summary.rows(self.manifest), *(("warning", text) for text in self.manifest["warnings"])]
        width = max(len(label) for label, _ in rows)
        text = "\n".join([headline, *(f"  {label.ljust(width)}  {value}" for label, value in rows)])
        # In a pre, which MathJax passes over.
        return {"text/plain": text, "text/html": f'<pre style="white-space:pre-wrap">{html.escape(text)}</pre>'}


def check_writable(path: Path) -> None:
    """Refuse a destination that cannot work, before any slow step."""
    if path.exists() and not path.is_file():
        raise UsageError(
            f"Cannot write {path}: it is a folder or a device.", "Give the name of a file.", code="cannot-write"
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(
            f"Cannot write {path}: {folder} is not a writable folder.", "Choose another place.", code="cannot-write"
        )


def write_files(files: Mapping[Path, bytes]) -> None:
    """Replace all of ``files`` or none."""
    for path in files:
        check_writable(path)
    contents = {path.resolve(): content for path, content in files.items()}
    new: dict[Path, Path] = {}
    old: dict[Path, Path] = {}
    try:
        with contextlib.ExitStack() as stack:
            prefixes = {}
            for folder in {path.parent for path in contents}:
                folder.mkdir(parents=True, exist_ok=True)
                prefixes[folder] = stack.enter_context(scratch.reserved(folder))
            for index, (path, content) in enumerate(contents.items()):
                new[path] = path.with_name(f"{prefixes[path.parent]}-{index}.new")
                old[path] = new[path].with_suffix(".old")
                for temporary in (new[path], old[path]):
                    stack.callback(temporary.unlink, missing_ok=True)
                with new[path].open("xb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, new[path])
                    _keep(path, old[path])
            with _interrupts_deferred():
                _swap(new, old)
    except OSError as error:
        raise ExportError(
            f"Could not write {next(iter(files))}: {error.strerror or error}.",
            "What was there is unchanged. Free some space, or choose another place.",
            code="cannot-write",
        ) from error


def _keep(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(path, backup)


def _swap(new: Mapping[Path, Path], old: Mapping[Path, Path]) -> None:
    done = []
    try:
        for path, temporary in new.items():
            os.replace(temporary, path)
            done.append(path)
    except OSError:
        for path in done:
            if old[path].exists():
                os.replace(old[path], path)
            else:
                path.unlink()
        raise


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def write_debug_folder(program: Path, files: Mapping[str, bytes]) -> Path:
    folder = program.with_name(f"{program.name}.debug")
    write_files({folder / name: content for name, content in files.items()})
    # Graphs of an earlier export would pass for stages of this one.
    for path in [*folder.glob("[0-9][0-9]-*.txt"), *folder.glob("etrecord.bin")]:
        if path.name not in files:
            path.unlink()
    return folder
