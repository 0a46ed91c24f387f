"""Replace several entries of a folder atomically.

No system call renames two files at once, so for a moment each entry is a link through one more link, ``current``::

    a.pte      -> HIDDEN/current/a.pte            HIDDEN/current -> old, and after one rename -> new
    a.pte.json -> HIDDEN/current/a.pte.json

First each entry becomes such a link to its own old content. Then one rename points ``current`` to the new content, and
then the new files replace the links. Whenever the process is killed, any program that opens the entries finds all the
old content or all the new, and ``settle`` makes them ordinary files again.

If the file system has no links, an entry is absent for that moment. The first entry is then removed first and restored
last, so it is never found with another set's files.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePath

from etx.program.saving import system


class CannotSwapFolderError(OSError):
    """The file system cannot replace a folder in one step, so the files in it must be replaced one by one."""


class Switch:
    """A switch replaces entries through a hidden folder. The caller fills ``new``; entries not in it are removed."""

    def __init__(self, hidden: Path) -> None:
        self.hidden, self.new = hidden, hidden / "new"
        self._root, self._current, self._journal = hidden.parent, hidden / "current", hidden / "entries"
        # These keep each entry's old content and, if the entry was a link of the user's, that link as it was written.
        self._old, self._old_links = hidden / "old", hidden / "old-links"

    @property
    def is_turned(self) -> bool:
        """This is true once the entries have their new content."""
        return os.readlink(self._current) == "new" if self._current.is_symlink() else self._current.exists()

    def turn(self, names: Sequence[str]) -> None:
        """Give the entries their new content. Call ``settle`` afterwards, whether or not this succeeds."""
        if len(names) == 1 and self._one_rename_suffices(names[0]):
            os.replace(self.new / names[0], self._root / names[0])
            return
        system.create(self._journal, json.dumps(names).encode())
        try:
            self._current.symlink_to("old", target_is_directory=True)
        except OSError:
            for name in names:
                if os.path.lexists(self._root / name):
                    os.replace(self._root / name, _prepare_path(self._old, name))
            self._current.touch()
            return
        for name in names:
            self._make_link(name)
        (self.hidden / "next").symlink_to("new", target_is_directory=True)
        os.replace(self.hidden / "next", self._current)

    def settle(self) -> None:
        """Replace the links with the content that they now lead to, and remove the hidden folder.

        This can be killed and run again. An entry that something else has replaced since is left alone.
        """
        sides = [self.new] if self.is_turned else [self._old_links, self._old]
        for name in reversed(self._names()):
            path = self._root / name
            if not (self._is_our_link(path, name) or (path.parent.is_dir() and not os.path.lexists(path))):
                continue
            source = next((side / name for side in sides if os.path.lexists(side / name)), None)
            if source is None or self._is_our_link(source, name):
                path.unlink(missing_ok=True)
            elif not system.exchange(source, path):
                if system.is_folder(source):
                    path.unlink(missing_ok=True)
                os.replace(source, path)
        self._journal.unlink(missing_ok=True)
        shutil.rmtree(self.hidden)

    def _one_rename_suffices(self, name: str) -> bool:
        source, path = self.new / name, self._root / name
        return not os.path.lexists(path) if source.is_dir() else source.exists() and not system.is_folder(path)

    def _link_text(self, name: str) -> str:
        return str(PurePath(*[".."] * (len(PurePath(name).parts) - 1), self.hidden.name, "current", name))

    def _is_our_link(self, path: Path, name: str) -> bool:
        return path.is_symlink() and os.readlink(path) == self._link_text(name)

    def _make_link(self, name: str) -> None:
        path, old = self._root / name, _prepare_path(self._old, name)
        if system.is_folder(path):
            old.symlink_to(self._link_text(name), target_is_directory=True)
            if not system.exchange(old, path):
                raise CannotSwapFolderError
            return
        if path.is_symlink():
            _prepare_path(self._old_links, name).symlink_to(os.readlink(path))
            old.symlink_to(path.parent.resolve() / os.readlink(path))
        elif path.exists():
            system.link_or_copy(path, old)
        (self.hidden / "link").symlink_to(self._link_text(name))
        os.replace(self.hidden / "link", path)

    def _names(self) -> list[str]:
        """Return the names in the journal, or none if the journal is incomplete.

        The folder may come from anywhere, so a name that leads out of it is dropped.
        """
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            root = self._root.resolve()
            names = [name for name in json.loads(self._journal.read_bytes()) if ".." not in PurePath(name).parts]
            places = [root, *(root / self.hidden.name / side.name for side in (self.new, self._old, self._old_links))]
            return [name for name in names if all(_is_inside(place, name) for place in places)]
        return []


def _is_inside(folder: Path, name: str) -> bool:
    return Path(os.path.realpath((folder / name).parent)).is_relative_to(folder)


def _prepare_path(side: Path, name: str) -> Path:
    (side / name).parent.mkdir(parents=True, exist_ok=True)
    return side / name
