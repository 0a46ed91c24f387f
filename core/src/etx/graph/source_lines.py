"""The line of the user's code that a node came from."""

from __future__ import annotations

import linecache
import re
from pathlib import Path

from torch.fx import Node

from etx.errors import is_user_code
from etx.graph.module_globs import module_name


def place_of(node: Node) -> str:
    """Such as ``model.py, line 12``, or the node's module where it has no line."""
    found = _innermost(node)
    return f"{Path(found[0]).name}, line {found[1]}" if found else module_name(node)


def quoted(node: Node) -> str:
    """For an error: the whole path and the line's text."""
    found = _innermost(node)
    return quoted_line(*found) if found else f"in {module_name(node)}"


def quoted_line(filename: str, number: int) -> str:
    text = linecache.getline(filename, number).strip()[:120]
    return f"{filename}, line {number}" + (f": `{text}`" if text else "")


def _innermost(node: Node) -> tuple[str, int] | None:
    frames = re.findall(r'File "([^"]+)", line ([0-9]+)', node.meta.get("stack_trace") or "")
    return next(((name, int(number)) for name, number in reversed(frames) if is_user_code(name)), None)
