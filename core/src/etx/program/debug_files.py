"""Write the folder ``OUT.pte.debug/``, which holds each stage's graph and an ETRecord."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from etx.program.saving import guard, sets


def save(program: Path, files: Mapping[str, bytes]) -> Path:
    """Write the debug files and return their folder. They are private, as an ETRecord holds the example's values."""
    folder = program.with_name(f"{program.name}.debug")

    def changes() -> sets.Changes:
        # Remove the graphs of an earlier export, which would look like stages of this one.
        earlier = [path.name for path in (*folder.glob("[0-9][0-9]-*.txt"), *folder.glob("etrecord.bin"))]
        return {f"{folder.name}/{name}": content for name, content in {**dict.fromkeys(earlier), **files}.items()}

    guard.check_parent(folder)
    sets.save(folder, changes, own_folder=folder.name, is_private=True)
    return folder
