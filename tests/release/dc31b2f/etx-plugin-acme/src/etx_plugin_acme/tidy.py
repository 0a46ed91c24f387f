"""``acme/tidy``: drop casts to the type that a tensor already has."""

from __future__ import annotations

import torch

from etx.graph import Match, Rule, make_pass


def changes_nothing(match: Match) -> bool:
    return match["self"].meta["val"].dtype == match["dtype"]


def check(match: Match) -> str | None:
    """Why to leave a match alone, as users will read it in the manifest."""
    return "it asks for a copy" if match["copy"] or match["memory_format"] else None


rule = Rule(torch.ops.aten.to.dtype, lambda match: match["self"], where=changes_nothing, check=check)
tidy = make_pass(rule)
