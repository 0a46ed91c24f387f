"""A kind of file that a command writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from etx.program.saving import guard, sets


@dataclass(frozen=True, kw_only=True)
class FileKind:
    """A kind of file that is saved in one step, and only ever over a file of the same kind.

    ``description`` completes "it is not ...", as "a report of etx" does. ``recognizes`` says from the content of the
    file at a path whether it is of this kind. ``default_name`` names the file when a folder is given, with a final
    slash. A kind that ``is_private`` can be read by its owner alone.
    """

    description: str
    recognizes: Callable[[Path], bool]
    default_name: str
    is_private: bool = False

    def destination(self, path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str] | None] = ()) -> Path:
        """The file that ``save`` would write. Call it before slow work: it raises ``UsageError`` if ``save`` would.

        It also refuses a file that is among the command's ``inputs``.
        """
        target = guard.file_in(path, self.default_name)
        guard.check_file(target, self.description, self.recognizes, inputs)
        return target

    def save(self, path: str | os.PathLike[str], content: bytes) -> Path:
        """Write the file, making folders as needed. A link at ``path`` is replaced, and what it led to is kept."""
        target = self.destination(path)
        sets.save(target, lambda: {self.destination(target).name: content}, is_private=self.is_private)
        return target
