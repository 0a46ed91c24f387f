"""Check that listing a plugin does not import torch, in a fresh interpreter that loads no other plugin."""

from __future__ import annotations

import subprocess
import sys

from etx_plugin_devkit import installed
from etx_plugin_devkit.logs import last_words

_SCRIPT = """
import contextlib, pkgutil, runpy, sys
prefix, entry_module = sys.argv[1:]
module = pkgutil.resolve_name(entry_module)
for hook in ("get_supported_passes", "get_model_schemes", "get_commands"):
    list(getattr(module, hook, list)() or ())
for spec in getattr(module, "get_supported_recipes", list)() or ():
    sys.argv[1:] = ["recipes", f"{prefix}/{spec.name}"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("etx", run_name="__main__")
sys.exit("torch" in sys.modules and 9)
"""


def problems(prefix: str) -> list[str]:
    command = [sys.executable, "-P", "-c", _SCRIPT, prefix, installed.entry_points()[prefix].value]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 9:
        return [f"Importing or listing {prefix} imports torch. Move that import into the hook that needs it."]
    return [f"It could not be listed alone: {last_words(done)}"] if done.returncode else []
