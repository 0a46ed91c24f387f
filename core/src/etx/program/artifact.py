"""``ExportResult`` holds the result of an export, and saves it with its manifest and side files."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etx.errors import UsageError
from etx.program import debug_files, destination, side_files, summary
from etx.program import manifest as manifests
from etx.program.saving import sets


@dataclass(frozen=True)
class ExportResult:
    """The result of an export: the program's bytes, its manifest as a JSON dict, and its side files by name."""

    buffer: bytes = field(repr=False)
    manifest: dict[str, Any]
    _debug_files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False, kw_only=True)
    is_cached: bool = field(default=False, repr=False, compare=False, kw_only=True)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> ExportResult:
        """Read the files that ``save`` wrote, and check them against the manifest."""
        buffer, manifest, files = manifests.read_with_files(Path(path))
        if manifest is None:
            missing = manifests.path_for(Path(path))
            raise UsageError(
                f"{path} has no manifest: {missing} is missing.", "Keep the two together.", code="no-manifest"
            )
        return cls(buffer, manifest, files=files)

    @staticmethod
    def destination(
        path: str | os.PathLike[str], model: str = "", inputs: Iterable[str | os.PathLike[str] | None] = ()
    ) -> Path:
        """Return the file that ``save`` would write, or raise the same ``UsageError``. Call this before slow work.

        A ``path`` with a final slash is a folder, in which the file is named after the MODEL string ``model``. The
        model's own file and the files in ``inputs`` are refused.
        """
        return destination.choose(path, model, inputs)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the program to ``path`` with its manifest and side files, all or none, creating folders as needed.

        Existing files are replaced only if they are a program and a manifest. A symbolic link is replaced, and its
        target is kept.
        """
        target, names = destination.choose(path), self.manifest.get("files") or {}
        folder = side_files.folder_for(target).name
        side_files.check_names(names)
        beside = {name: side_files.checked(name, self.files.get(name), self.manifest, name) for name in names}

        def changes() -> sets.Changes:
            destination.check_side_files(destination.choose(target), beside)
            # Remove the replaced export's side files, which would look like ours. Keep any that the user has edited.
            earlier = side_files.read_intact(target, {"files": side_files.listed_for(target)})
            return {
                target.name: self.buffer,
                manifests.path_for(target).name: manifests.to_text(self.manifest),
                **{f"{folder}/{name}": content for name, content in {**dict.fromkeys(earlier), **beside}.items()},
            }

        sets.save(target, changes, own_folder=folder)
        if self._debug_files:
            debug_files.save(target, self._debug_files)
        return target

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        """Show the summary that ``etx export`` prints, in IPython and in notebooks."""
        headline = summary.headline(self.manifest)
        rows = [*summary.rows(self.manifest), *(("warning", text) for text in self.manifest["warnings"])]
        width = max(len(label) for label, _ in rows)
        text = "\n".join([headline, *(f"  {label.ljust(width)}  {value}" for label, value in rows)])
        # MathJax leaves the text in a <pre> element alone.
        return {"text/plain": text, "text/html": f'<pre style="white-space:pre-wrap">{html.escape(text)}</pre>'}
