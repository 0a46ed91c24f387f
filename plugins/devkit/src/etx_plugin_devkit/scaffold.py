"""Write a new plugin from the template."""

from __future__ import annotations

import importlib.metadata
import os
import re
from pathlib import Path

import etx

_TEMPLATE = Path(__file__).parent / "template"
# etx's own distributions and schemes, whether installed or not.
_RESERVED = {
    "etx",
    "core",
    "all",
    "common",
    "custom",
    "demo",
    "xnnpack",
    "arm",
    "samsung",
    "devkit",
    "hub",
    "workbench",
}


def write(name: str, parent: Path) -> Path:
    _check_name(name)
    folder = parent / f"etx-plugin-{name}"
    spellings = {
        "@name@": name,
        "@package@": f"etx_plugin_{name.replace('-', '_')}",
        "@Name@": name.title().replace("-", ""),
    }

    def filled(text: str) -> str:
        return re.sub("|".join(spellings), lambda found: spellings[found[0]], text)

    def files() -> dict[str, str]:
        if os.path.lexists(folder):
            raise etx.UsageError(
                f"{folder} exists already.", "Move it, or choose another name or --dir.", code="cannot-write"
            )
        return {
            filled(source.relative_to(_TEMPLATE).with_suffix("").as_posix()): filled(source.read_text(encoding="utf-8"))
            for source in _TEMPLATE.rglob("*.in")
        }

    return etx.save_folder(folder, files)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 30:
        raise etx.UsageError(
            f"{name!r} is not a name for a plugin.",
            "Use up to 30 lower-case letters, digits and single hyphens, starting with a letter, such as acme-npu.",
        )
    if name.startswith("etx-"):
        raise etx.UsageError(f"{name} would become etx-plugin-{name}.", "Give the bare name, such as acme.")
    installed = {entry.name: entry.dist for entry in importlib.metadata.entry_points(group="etx")}
    if name in _RESERVED or name in installed:
        owner = getattr(installed.get(name), "name", "etx itself")
        raise etx.UsageError(f"The name {name} is taken, by {owner}.", "Choose another.")
