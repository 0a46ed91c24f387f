"""Rank modules by the accuracy that quantizing each one costs."""

from __future__ import annotations

import math
from typing import Any

import etx

# Multiplications to spend on a ranking: about half a minute of one core.
_WORK = 5e11
_FEWEST_SAMPLES = 2


def ranking(draft: etx.Draft) -> list[dict[str, Any]]:
    """The worst first. Each is measured with only itself quantized, and such noises add up to about the whole."""
    modules = draft.modules
    work = len(modules) * sum(counts["products"] for counts in modules.values())
    samples = max(_FEWEST_SAMPLES, int(_WORK / max(work, 1)))
    found = [
        {"name": name, "sqnr_db": round(_decibels(draft.accuracy(modules.keys() - {name}, samples)), 2), **counts}
        for name, counts in modules.items()
    ]
    total = sum(map(noise, found))
    return [item | {"noise_share": round(noise(item) / total, 4)} for item in sorted(found, key=noise, reverse=True)]


def noise(module: dict[str, Any]) -> float:
    """As a share of the signal's power."""
    return 10 ** (-module["sqnr_db"] / 10)


def _decibels(accuracy: dict[str, Any]) -> float:
    """A model with only integer outputs has no SQNR, and its share of wrong decisions stands in for the noise."""
    if accuracy["sqnr_db"] is not None:
        return accuracy["sqnr_db"]
    return -10 * math.log10(max(1 - (accuracy["top1_agreement"] or 0), 1e-20))
