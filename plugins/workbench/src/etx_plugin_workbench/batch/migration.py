"""Bring an ``etx.toml`` that was written for an earlier release up to date, as it is read."""

from __future__ import annotations

# Format 1 was released while these passes had a name under the XNNPACK plugin's prefix.
_RENAMED_PASSES = {
    f"xnnpack/{name}": f"common/{name}"
    for name in ("linears", "simplify", "batch-norm", "gelu", "fold-scales", "first-token")
}


def rename_passes(names: list[str]) -> list[str]:
    """Return the passes under their present names, each once."""
    return list(dict.fromkeys(_RENAMED_PASSES.get(name, name) for name in names))
