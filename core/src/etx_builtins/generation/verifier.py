"""Verify a program on sequences of calls, and compute the figures for its manifest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from etx.data.sequences import CallSequence
from etx.job.request import Floors
from etx.steps.quantize.slices import InSlices
from etx.verification import probes
from etx.verification.verify import Verification
from etx_builtins.generation import borrowing, generates, samples
from etx_builtins.generation.sequences import (
    DEFAULT_MAX_KL,
    SequenceResults,
    check_budgets,
    check_sequences,
    floor_of,
    sequences_from_examples,
)


def verify(job: Verification) -> dict[str, Any]:
    """Verify the program, and return the fields to add to the manifest's ``verification``."""
    methods, floors = job.methods, job.floors
    for method in methods:
        borrowing.check_unchanged(method)
    if samples.has_sequences(methods[0]):
        data, sequences = job.samples.whole_for_verification(methods[0], samples.EMULATED_SEQUENCES)
    else:
        data, sequences = "example", sequences_from_examples(methods)
    with InSlices():
        checked = check_sequences(methods, job.load_all, sequences, _probes(job), floors, job.recorder)
    check_budgets(checked, methods, data, floors, job.context)
    found = _figures(checked, data, floor_of(methods, floors), floors) if generates(methods[0]) else {}
    if checked.float_sqnr_db is not None:
        before = job.section.get("float_graph_sqnr_db", checked.float_sqnr_db)
        found["float_graph_sqnr_db"] = round(min(before, checked.float_sqnr_db), 2)
    coverage = job.section["coverage"]
    count = checked.probes + (0 if generates(methods[0]) else checked.samples)
    return found | {"coverage": coverage | {"sequences": count, "calls": max(coverage["calls"], checked.repeated)}}


def _probes(job: Verification) -> Iterable[CallSequence]:
    if job.runner.is_emulated and generates(job.methods[0]) and any(map(probes.is_slow, job.methods)):
        job.context.note("Emulation is slow, so the context was not filled to its end.")
        return ()
    return samples.probes_of(job.methods[0].group, job.context)


def _figures(checked: SequenceResults, data: str, floor: float, floors: Floors) -> dict[str, Any]:
    """Return the manifest's figures for a generating model. They describe the logits after subtracting their mean."""
    total = checked.total
    return {
        "samples": checked.samples,
        "tokens": total.logits.decisions,
        "data": data,
        "kl_divergence": float(f"{total.kl:.4g}"),
        "top1_agreement": round(total.logits.agreement or 0, 4),
        "sqnr_db": round(total.sqnr_db, 2),
        "max_abs_error": min(total.logits.max_error, 1e38),
        "max_kl": DEFAULT_MAX_KL if floors.max_kl is None else floors.max_kl,
        "min_sqnr_db": floor,
        "outputs": [
            {
                "method": method,
                "name": name,
                "sqnr_db": round(stats.sqnr_db, 2) if stats.elements else None,
                "top1_agreement": None if stats.agreement is None else round(stats.agreement, 4),
                "parts": [],
            }
            for (method, name), stats in total.outputs.items()
        ],
    }
