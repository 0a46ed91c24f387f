"""HTML in which whatever is not built here is text."""

from __future__ import annotations

import html
from typing import Any


class Markup(str):
    """Already escaped."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """A child is markup, text, None, or a list of those. ``class_`` and ``text_anchor`` are spelled as in HTML."""
    texts = {key: f"{value:.1f}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"' for key, text in texts.items())
    return Markup(f"<{name}{pairs}>{_joined(children)}</{name}>")


def _joined(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_joined, child))
    return child if isinstance(child, Markup) else "" if child is None else html.escape(str(child))
