"""Ask ``etx`` in another process what is installed, so that a plugin under test is never imported here."""

from __future__ import annotations

import difflib
import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import etx
from etx_plugin_devkit.logs import last_words


def entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    """Return each plugin's entry point by its prefix. The core's built-ins have no prefix, and are left out."""
    entries = importlib.metadata.entry_points(group="etx")
    return {entry.name: entry for entry in entries if not entry.module.startswith("etx_builtins.")}


def listing(command: str) -> list[dict[str, Any]]:
    done = subprocess.run([sys.executable, "-P", "-m", "etx", command, "--json"], capture_output=True, text=True)
    if done.returncode:
        raise etx.VerificationError(
            f"`etx {command}` ended with exit code {done.returncode}: {last_words(done)}",
            "A plugin crashes as it loads.",
            code="plugin-failed",
        )
    return json.loads(done.stdout)


def plugin(name: str) -> dict[str, Any]:
    """Return the listing of the plugin with this prefix or distribution."""
    plugins = [item for item in listing("plugins") if not item["built_in"]]
    found = next((item for item in plugins if name in (item["name"], item["distribution"])), None)
    if found is None:
        raise etx.UsageError(
            f"No plugin named {name} is installed.",
            _nearest(name, [item["name"] for item in plugins]),
            code="missing-plugin",
        )
    return found


def chosen(prefix: str, recipes: Sequence[dict[str, Any]], names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the plugin's recipes with these names, which may lack the prefix. With no names, return all of them."""
    own = [recipe for recipe in recipes if recipe["name"].startswith(f"{prefix}/")]
    known = {name: recipe for recipe in own for name in (recipe["name"], *recipe["aliases"])}
    found = []
    for name in [names] if isinstance(names, str) else dict.fromkeys(names):
        if (recipe := known.get(name) or known.get(f"{prefix}/{name}")) is None:
            raise etx.UsageError(
                f"{prefix} has no recipe {name}.", _nearest(name, [item["name"] for item in own]), code="unknown-recipe"
            )
        found.append(recipe)
    unavailable = [recipe for recipe in found or own if not recipe["available"]]
    if unavailable and (found or unavailable == own):
        missing = unavailable[0]["missing"][0]
        raise etx.UnavailableError(
            f"{unavailable[0]['name']} is not available on this machine. {missing['name']}: {missing['detail']}",
            missing["remedy"],
        )
    return found or own


def _nearest(name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known) or '(none)'}."
