"""Decide which options may be read back from a manifest.

Anyone can write a manifest, so nothing in one may make etx run code, open a file, reach a host or skip a guard.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from etx.registry.discovery import Plugin

# An option with one of these words in its name may grant trust, say what to run or where, or hold a secret.
_GUARDED = re.compile(
    r"trust|safe|secur|allow|permit|sandbox|verify|remote|pickle|passw|secret|credential|"
    r"(^|_)(code|exec|executable|script|cmd|command|module|import|loader|plugin|program|binary|runner|simulator|"
    r"path|file|dir|folder|host|hostname|server|port|url|address|endpoint|proxy|device|board|serial|token|key|auth)"
    r"s?($|_)",
    re.IGNORECASE,
)
_NUMBER_OR_WORD = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[\w+-]*")
_SWITCHES = ("true", "false", "yes", "no", "on", "off")


def of_model(options: Mapping[str, Any], owner: Plugin, scheme: str) -> dict[str, Any]:
    """Return the model options that may be stored in a manifest and read back.

    Those are the options that the scheme's plugin lists. If it has no list, they are the plain values except switches.
    """
    listed = owner.call("get_reusable_model_options", scheme=scheme)
    names = None if listed is None else set(listed)

    def is_reusable(name: str, value: Any) -> bool:
        if not isinstance(value, int | str) or os.path.isabs(str(value)):
            return False
        return _is_plain(name, value) and str(value).lower() not in _SWITCHES if names is None else name in names

    return {name: value for name, value in options.items() if is_reusable(name, value)}


def of_recipe(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe options that may be passed to the runner of a saved program."""
    return {name: value for name, value in options.items() if _is_plain(name, value)}


def _is_plain(name: str, value: Any) -> bool:
    """Tell whether an option holds only numbers and single words, and has a name that grants nothing."""
    items = value if isinstance(value, list) else [value]
    return not _GUARDED.search(name) and all(_NUMBER_OR_WORD.fullmatch(str(item)) for item in items)
