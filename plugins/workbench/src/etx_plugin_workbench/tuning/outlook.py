"""What a recipe would cost if it met the budget, judged before it is fitted or lowered; and whether that can win."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import etx
from etx_plugin_workbench import display, sensitivity
from etx_plugin_workbench.tuning import remedies
from etx_plugin_workbench.tuning.budget import Accuracy, Budget

Modules = Sequence[Mapping[str, Any]]

# At best, the backend does this much better than its simulation, and fitting gains that much beside the outliers.
BACKEND_GAIN_DB, FITTING_GAIN_DB = 2.0, 5.0
# A recipe may have faster kernels than its rival, and a better layout, but only by so much.
_LEAST_WORK, _MOST_BYTES = 0.75, 1.05
# A rival that was clearly outrun, as by a float program, may just have slow kernels.
_LEAST_WORK_IF_OUTRUN = 0.5
_SURVEY_SAMPLES, _SURVEY_WORK = 8, 5e10


class Cost(TypedDict):
    """The multiplications of a call that are quantized, those that the recipe could quantize, and the bytes."""

    quantized: float
    quantizable: float
    weight_bytes: float


class Outlook(TypedDict):
    """``unfitted`` is the accuracy on the survey's samples, if that was measured."""

    likely: Cost
    at_best: Cost
    unfitted: Accuracy | None


class Rival(TypedDict):
    """A program of the same backend that meets the budget, or is likely to."""

    name: str
    bytes: float
    cost: Cost
    is_outrun: bool


def _added_bytes(module: Mapping[str, Any]) -> int:
    return 4 * module["weights"] - module["bytes"]


def cost_of(draft: etx.Draft, in_float: Modules = ()) -> Cost:
    total = sum(counts["products"] for counts in draft.modules.values())
    return Cost(
        quantized=total - sum(module["products"] for module in in_float),
        quantizable=total,
        weight_bytes=draft.weight_bytes + sum(map(_added_bytes, in_float)),
    )


def rough_accuracy(draft: etx.Draft, budget: Budget) -> Accuracy:
    """For a model that generates, a number of samples would also cut each one short."""
    return draft.accuracy((), _SURVEY_SAMPLES if budget.max_kl is None else None)


def survey(source: etx.Draft, arguments: list[str], budget: Budget, progress: etx.Progress) -> Outlook:
    """From a simulation without the fitting passes, on the capture that the variants of ``source`` share."""
    skipped = remedies.default_passes(arguments)
    more = [*remedies.each("--skip-pass", skipped), *budget.measuring_flags()]
    draft = source.variant([*arguments, *more], progress=progress)
    plain = cost_of(draft)
    unfitted = rough_accuracy(draft, budget) if budget.limits_noise and draft.modules else None
    if unfitted is None or (shortfall := budget.shortfall(unfitted)) <= 0:
        return Outlook(likely=plain, at_best=plain, unfitted=unfitted)
    ranking = sensitivity.ranking(draft, progress, _SURVEY_WORK, fewest_samples=1)
    noises = list(map(sensitivity.noise, ranking))
    allowed = sum(noises) * 10 ** (-shortfall / 10)
    likely = _least_cost(plain, ranking, noises, allowed)
    if remedies.promoting_options(arguments):
        return Outlook(likely=likely, at_best=plain, unfitted=unfitted)
    if skipped or remedies.missing_passes(arguments):
        usual = statistics.median(noises)
        noises = [min(noise, usual) * 10 ** (-FITTING_GAIN_DB / 10) for noise in noises]
    at_best = _least_cost(plain, ranking, noises, allowed * 10 ** (BACKEND_GAIN_DB / 10))
    return Outlook(likely=likely, at_best=at_best, unfitted=unfitted)


def _least_cost(plain: Cost, modules: Modules, noises: Sequence[float], allowed: float) -> Cost:
    """With just enough in float to bring the sum of the noises down to ``allowed``."""
    return Cost(
        quantized=plain["quantized"] - least_price([module["products"] for module in modules], noises, allowed),
        quantizable=plain["quantizable"],
        weight_bytes=plain["weight_bytes"] + least_price(list(map(_added_bytes, modules)), noises, allowed),
    )


def least_price(prices: Sequence[float], noises: Sequence[float], allowed: float) -> float:
    """A part of a module may be bought, so no choice of whole ones is cheaper."""
    excess, paid = sum(noises) - allowed, 0.0
    for price, noise in sorted(zip(prices, noises, strict=True), key=lambda pair: pair[0] / pair[1]):
        paid += price * min(max(excess / noise, 0), 1)
        excess -= noise
    return paid


def why_it_loses(cost: Cost, rivals: Sequence[Rival], budget: Budget) -> str | None:
    """None if it may win. For speed, a recipe that needs nothing in float is always worth timing."""
    for rival in rivals:
        # A backend that has compressed the rival's weights would compress these too.
        size = cost["weight_bytes"] * min(1, rival["bytes"] / (rival["cost"]["weight_bytes"] or 1))
        if budget.goal == "size" and size > rival["bytes"] * _MOST_BYTES:
            return (
                f"it would take at least {display.size(size)}, and {rival['name']} takes {display.size(rival['bytes'])}"
            )
        if budget.max_size is not None and size > budget.max_size * _MOST_BYTES:
            return f"it would take at least {display.size(size)}, and {rival['name']} fits"
        least = rival["cost"]["quantized"] * (_LEAST_WORK_IF_OUTRUN if rival["is_outrun"] else _LEAST_WORK)
        if budget.goal == "speed" and cost["quantized"] < min(cost["quantizable"], least):
            share = 1 - cost["quantized"] / cost["quantizable"]
            return f"it would need at least {share:.0%} of its work in float, far more than {rival['name']}"
    return None
