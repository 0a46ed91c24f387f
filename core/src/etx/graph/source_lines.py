"""Find the line of the user's code that a node came from."""

from __future__ import annotations

import linecache
import re
from pathlib import Path

from torch.fx import Node

from etx.errors import is_user_code
from etx.graph.module_globs import module_name, module_paths


def short_location(node: Node) -> str:
    """Return a short location of ``node``, such as ``model.py, line 12, in head``."""
    found = _innermost_user_frame(node)
    line = [f"{Path(found[0]).name}, line {found[1]}"] if found else []
    return ", in ".join([*line, *module_paths(node)[-1:]]) or module_name(node)


def quoted(node: Node, otherwise: str | None = None) -> str:
    """Return the path, number and text of the source line of ``node``, for an error message.

    If the line is unknown, return ``otherwise``, which defaults to the name of the node's module.
    """
    found = _innermost_user_frame(node)
    return quoted_line(*found) if found else f"the module {module_name(node)}" if otherwise is None else otherwise


def quoted_line(filename: str, number: int) -> str:
    text = linecache.getline(filename, number).strip()[:120]
    return f"{filename}, line {number}" + (f": `{text}`" if text else "")


def frames_in(text: str) -> list[tuple[str, int]]:
    """Return the file and line number of each frame of the user's code in the text of a traceback."""
    frames = re.findall(r'File "([^"]+)", line ([0-9]+)', text)
    return [(name, int(number)) for name, number in frames if is_user_code(name)]


def _innermost_user_frame(node: Node) -> tuple[str, int] | None:
    return next(reversed(frames_in(node.meta.get("stack_trace") or "")), None)
