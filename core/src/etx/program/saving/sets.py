"""Write a set of files, so that a failure or a kill at any moment leaves the old set or the new one."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from etx.errors import ExportError, UsageError
from etx.program.saving import guard, system, turns
from etx.program.saving.switch import CannotSwapFolderError, Switch

# This maps each relative path, written with "/", to its content, to a file to copy, or to None to remove the file.
Changes = Mapping[str, bytes | str | Path | None]


def save_folder(folder: str | os.PathLike[str], changes: Callable[[], Changes]) -> Path:
    """Create a folder or change its files, all or none. Other files stay, and no link in it is written through.

    ``changes`` is called while no other save of the folder runs, so it may inspect the folder, and raise to refuse. It
    maps each relative path to bytes, text, the ``Path`` of a file to copy, or None to remove the file.
    """
    target = Path(folder)
    guard.check_folder(target)
    with _report_os_errors(target):
        if not target.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                stack.enter_context(turns.taken(target.parent, target.name))
                if not target.is_dir():
                    inside = {f"{target.name}/{name}": content for name, content in changes().items()}
                    _Save(target.parent, target.name, inside).run(stack)
                    return target
        with contextlib.ExitStack() as stack:
            stack.enter_context(turns.taken(target, "."))
            _Save(target, ".", changes()).run(stack)
    return target


def save(path: Path, changes: Callable[[], Changes], *, own_folder: str = "", is_private: bool = False) -> None:
    """Apply ``changes`` to the folder of ``path`` as ``save_folder`` does, holding only the lock for that name.

    ``own_folder`` is a subfolder that belongs to the set. If it is a link, the files in its target are not copied.
    """
    with _report_os_errors(path), contextlib.ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(turns.taken(path.parent, path.name))
        _Save(path.parent, path.name, changes(), own_folder, is_private).run(stack)


class _Save:
    def __init__(self, root: Path, name: str, changes: Changes, own_folder: str = "", is_private: bool = False) -> None:
        self._root, self._name, self._own_folder, self._is_private = root, name, own_folder, is_private
        for inner in changes:
            path = root / inner
            if ".." in PurePosixPath(inner).parts or PurePosixPath(inner).anchor:
                raise UsageError(f"{inner} is not a path inside {root}.", "Use a plain name.", code="cannot-write")
            if path.is_dir() or any(parent.exists() and not parent.is_dir() for parent in path.parents):
                raise UsageError(
                    f"Cannot write {path}: a file or a folder is in the way.", "Move that away.", code="cannot-write"
                )
        self._changes = {
            inner: content for inner, content in changes.items() if content is not None or os.path.lexists(root / inner)
        }

    def run(self, turn: contextlib.ExitStack) -> None:
        """Apply the changes. This releases the lock in ``turn`` itself, as a deferred signal may end the process."""
        if not self._changes:
            return
        own = [name for name in self._changes if name.startswith(f"{self._own_folder}/")]
        # If the names change, the subfolder is swapped as a whole, so that it never lists a file of the other set.
        has_other_names = any(self._changes[name] is None or not (self._root / name).exists() for name in own)
        with contextlib.ExitStack() as signals:
            try:
                self._attempt(signals, whole=self._own_folder if has_other_names else "")
            except CannotSwapFolderError:
                self._attempt(signals, whole="")
            finally:
                turn.close()

    def _attempt(self, signals: contextlib.ExitStack, whole: str) -> None:
        entries = list(dict.fromkeys(self._entry(name, whole) for name in self._changes))
        switch = Switch(turns.hidden_folder(self._root, self._name))
        switch.new.mkdir(parents=True)
        try:
            self._fill(switch.new, entries)
            signals.enter_context(system.defer_signals())
            switch.turn(entries)
        except BaseException:
            with contextlib.suppress(OSError):  # The next save tries again.
                switch.settle()
            raise
        try:
            switch.settle()
        except OSError:  # The new files are already visible, so one more attempt is worthwhile.
            self._settle_again(switch)
        self._remove_emptied(self._root)

    def _settle_again(self, switch: Switch) -> None:
        try:
            switch.settle()
        except OSError as error:
            raise ExportError(
                f"The new files could not be moved out of {switch.hidden}: {error.strerror or error}.",
                "Keep that folder, and save again.",
                code="cannot-write",
            ) from error

    def _entry(self, name: str, whole: str) -> str:
        """Return the entry to replace for a file: its outermost parent that is absent or a link, or else the file."""
        above = (str(parent) for parent in reversed(PurePosixPath(name).parents[:-1]))
        return next((place for place in above if place == whole or not system.is_folder(self._root / place)), name)

    def _fill(self, new: Path, entries: list[str]) -> None:
        for entry in entries:
            if system.is_folder(present := self._root / entry):
                shutil.copytree(present, new / entry, symlinks=True, copy_function=system.link_or_copy)
            elif present.is_dir() and entry != self._own_folder:
                shutil.copytree(present, new / entry)
        for name, content in self._changes.items():
            path = new / name
            path.unlink(missing_ok=True)
            if content is None:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, path)
            else:
                system.create(path, content.encode() if isinstance(content, str) else content, self._mode(name))
        self._remove_emptied(new)

    def _mode(self, name: str) -> int | None:
        if self._is_private:
            return stat.S_IRUSR | stat.S_IWUSR
        return stat.S_IMODE(path.stat().st_mode) if (path := self._root / name).exists() else None

    def _remove_emptied(self, root: Path) -> None:
        for name in (name for name, content in self._changes.items() if content is None):
            with contextlib.suppress(OSError):
                for parent in PurePosixPath(name).parents[:-1]:
                    (root / parent).rmdir()


@contextlib.contextmanager
def _report_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"Could not write {path}: {error.strerror or error}.",
            "What was there is unchanged. Free some space, or choose another place.",
            code="cannot-write",
        ) from error
