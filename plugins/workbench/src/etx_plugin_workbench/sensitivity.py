"""Rank modules by the accuracy that quantizing each one costs."""

from __future__ import annotations

from typing import Any

import etx

# Multiplications to spend on a ranking: about half a minute of one core.
_WORK = 5e11


def ranking(
    draft: etx.Draft, progress: etx.Progress, work: float = _WORK, fewest_samples: int = 2
) -> list[dict[str, Any]]:
    """The worst first. Each is measured with only itself quantized, and such noises add up to about the whole."""
    modules, found = draft.modules, list[dict[str, Any]]()
    products = len(modules) * sum(counts["products"] for counts in modules.values())
    samples = max(fewest_samples, int(work / max(products, 1)))
    # What no module accounts for, such as a quantized embedding table.
    rest = _noise_of(draft.accuracy(modules, samples)) if modules else 0
    for name, counts in modules.items():
        progress.advance("Ranking modules", len(found), len(modules))
        whole = _noise_of(draft.accuracy(modules.keys() - {name}, samples))
        found.append({"name": name, "sqnr_db": round(etx.decibels(1, max(whole - rest, whole / 100)), 2), **counts})
    total = sum(map(noise, found))
    return [item | {"noise_share": round(noise(item) / total, 4)} for item in sorted(found, key=noise, reverse=True)]


def noise(module: dict[str, Any]) -> float:
    """As a share of the signal's power."""
    return 10 ** (-module["sqnr_db"] / 10)


def _noise_of(accuracy: dict[str, Any]) -> float:
    """A model with only integer outputs has no SQNR, and its share of wrong decisions stands in for the noise."""
    found = 1 - (accuracy["top1_agreement"] or 0) if accuracy["sqnr_db"] is None else noise(accuracy)
    return max(found, 1e-20)
