"""Which files a job needs: to send them to a cluster, and to tell whether they have changed."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import etx
from etx_plugin_workbench.batch import paths
from etx_plugin_workbench.batch.config import Job


def checksum(path: Path) -> str | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def needed(job: Job, folder: Path) -> list[str]:
    """Relative to ``folder``: what the job names, and what a factory imports from beside it or names in a string."""
    waiting = [folder / name for name in job.named]
    place = job.arguments[0].rpartition(":")[0]
    home = (folder / place).parent if place.endswith(".py") else folder
    waiting += _modules(home, place)
    found: set[str] = set()
    while waiting:
        path = waiting.pop()
        if path.is_dir():
            found_below = etx.files_in(path, hidden=True)
            waiting += (file for file in found_below if file.is_file() and "__pycache__" not in file.parts)
        elif (name := paths.relative(path, folder)) not in found:
            found.add(name)
            waiting += _mentioned(path, home, folder) if path.suffix == ".py" else ()
    return sorted(found)


def _modules(root: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        root /= part
        yield from filter(os.path.isfile, (Path(f"{root}.py"), root / "__init__.py"))


def _mentioned(source: Path, home: Path, folder: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):  # The export will say so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (path for alias in node.names for path in _modules(home, alias.name))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(source.parents):
            root = source.parents[node.level - 1] if node.level else home
            yield from (path for alias in node.names for path in _modules(root, f"{node.module or ''}.{alias.name}"))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and not os.path.isabs(node.value):
            yield from filter(os.path.isfile, (source.parent / node.value, folder / node.value))
