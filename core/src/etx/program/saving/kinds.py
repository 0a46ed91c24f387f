"""``FileKind`` saves the files that a command writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from etx.program.saving import guard, sets


@dataclass(frozen=True, kw_only=True)
class FileKind:
    """A kind of file that is saved atomically, and that replaces only a file of the same kind.

    - ``description`` completes the message "it is not ...". An example is "a report of etx".
    - ``recognizes(path)`` tells from a file's content whether it is of this kind.
    - ``default_name`` names the file when the user gives a folder, with a final slash.
    - ``is_private`` makes the file readable by its owner alone.
    """

    description: str
    recognizes: Callable[[Path], bool]
    default_name: str
    is_private: bool = False

    def destination(self, path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str] | None] = ()) -> Path:
        """Return the file that ``save`` would write, or raise the same ``UsageError``. Call this before slow work.

        A file that is among the command's ``inputs`` is refused too.
        """
        target = guard.file_in(path, self.default_name)
        guard.check_file(target, self.description, self.recognizes, inputs)
        return target

    def save(self, path: str | os.PathLike[str], content: bytes) -> Path:
        """Write the file, creating folders as needed. A link at ``path`` is replaced, and its target is kept."""
        target = self.destination(path)
        sets.save(target, lambda: {self.destination(target).name: content}, is_private=self.is_private)
        return target
