"""Resolve the user's metrics and their budgets. This imports no torch, and imports a function's file only on demand."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etx.errors import UsageError, boundary, suggest
from etx.registry import discovery, functions
from etx.spec.metrics import Kind, MetricSpec

# A function whose first parameter has one of these names gets the labels first, as scikit-learn's do.
_LABEL_NAMES = ("y_true", "y", "label", "labels", "target", "targets", "reference", "references", "truth")
_FUNCTION = MetricSpec("function", "")


@dataclass(frozen=True)
class Metric:
    """A metric with its optional budget.

    ``source`` is the plugin that provides it, a function, or a function's location as ``file.py:name``.
    """

    name: str
    spec: MetricSpec
    source: discovery.Plugin | Callable[..., Any] | str
    max_drop: float | None = None

    @functools.cached_property
    def _function(self) -> Any:
        return functions.find_function(self.source, code="bad-metric") if isinstance(self.source, str) else self.source

    @functools.cached_property
    def _parameters(self) -> list[str]:
        """Return the names of the parameters that receive the outputs and the labels."""
        if isinstance(self.source, discovery.Plugin):
            return ["predictions", "labels"]
        with boundary(f"The metric {self.name} has no signature", "Wrap it.", UsageError, code="bad-metric"):
            every = inspect.signature(getattr(self._function, "forward", self._function)).parameters.values()
        taken = [item for item in every if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
        needed = [item.name for item in taken if item.default is item.empty or item.name in _LABEL_NAMES]
        if not 1 <= len(needed) <= 2:
            raise UsageError(
                f"The metric {self.name} takes {len(needed)} arguments.",
                "Give a function of (outputs, labels), or of the outputs alone.",
                code="bad-metric",
            )
        return needed

    def load(self) -> None:
        """Import the function's file, and raise an error if the function cannot be a metric."""
        assert self._parameters

    @property
    def needs_labels(self) -> bool:
        return self.spec.takes not in ("tokens", "vectors", "boxes") and len(self._parameters) == 2

    @property
    def higher_is_better(self) -> bool | None:
        """Tell whether a higher value is better. The result is None for a function that does not declare it."""
        if isinstance(self.source, discovery.Plugin):
            return self.spec.higher_is_better
        return getattr(self._function, "higher_is_better", None)

    @property
    def is_from_0_to_1(self) -> bool:
        """Tell whether the metric runs from 0 to 1.

        An error rate counts, though it can exceed 1 if nothing is right.
        """
        return self.spec.is_share or (self.name == "map" and self.spec.takes == "boxes")

    def drop(self, of_float: float, of_program: float) -> float:
        """Return how much worse the program is. If it is unknown which direction is worse, any change counts."""
        if self.higher_is_better is None:
            return abs(of_float - of_program)
        return of_float - of_program if self.higher_is_better else of_program - of_float

    def allows(self, drop: float) -> bool:
        return self.max_drop is None or drop <= self.max_drop + 1e-12  # 0.98 - 0.97 is a little over 0.01.

    def compute(self, predictions: Any, labels: Any) -> float:
        remedy = "Correct it, so that it gives one number for all the outputs and labels."
        with boundary(f"The metric {self.name} failed", remedy, UsageError, code="bad-metric"):
            if isinstance(self.source, discovery.Plugin):
                given = {"name": self.spec.name, "predictions": predictions, "labels": labels}
                return float(self.source.call("compute_metric", **given))
            arguments = [predictions, labels][: len(self._parameters)]
            return float(self._function(*arguments[:: -1 if self._parameters[0] in _LABEL_NAMES else 1]))


def all_metrics() -> list[Metric]:
    listed = [
        Metric(f"{plugin.name}/{name}", spec, plugin)
        for plugin in discovery.all_plugins()
        for name, spec in plugin.metrics.items()
    ]
    return [*_built_in().values(), *listed]


def resolve(given: Any, max_drop: Mapping[str, float]) -> tuple[Metric, ...]:
    """Return the ``given`` metrics with their budgets. A budget for a metric that was not given adds that metric."""
    if not isinstance(max_drop, Mapping):
        raise UsageError(f"max_drop is {max_drop!r}.", 'Give a dict, as in {"accuracy": 0.01}.', code="bad-metric")
    found: dict[str, Metric] = {}

    def add(metric: Metric) -> Metric:
        if found.setdefault(metric.name, metric).source != metric.source:
            raise UsageError(f"Two metrics are named {metric.name}.", "Rename your function.", code="bad-metric")
        return found[metric.name]

    for item in [given] if isinstance(given, str) or callable(given) else given or ():
        add(_find(item))
    for name, amount in max_drop.items():
        metric = found.get(name) or add(_find(name, list(found)))
        if isinstance(amount, bool) or not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
            raise UsageError(
                f"The largest drop of {metric.name} is {amount}.",
                "Give a number from 0 in the metric's own unit, also for a metric that rises as it gets worse.",
                code="bad-metric",
            )
        if metric.is_from_0_to_1 and float(amount) >= 1:
            raise UsageError(
                f"The budget of {metric.name} is {amount:g}, which is {amount:.0%}, and so allows anything.",
                f"For {amount:g} in a hundred, give {float(amount) / 100:g}.",
                code="loose-budget",
            )
        if metric.max_drop is not None:
            raise UsageError(f"{metric.name} has two budgets.", "Give one.", code="bad-metric")
        found[metric.name] = dataclasses.replace(metric, max_drop=float(amount))
    return tuple(found.values())


def scored_as(metrics: Sequence[Metric]) -> Kind | None:
    """Return the kind of labels that a reader of samples should look for. For ``vectors`` it need not look for any."""
    kinds = {metric.spec.takes for metric in metrics if metric.needs_labels or metric.spec.takes in ("tokens", "boxes")}
    order: tuple[Kind, ...] = ("boxes", "classes", "text", "outputs", "tokens")
    return next((kind for kind in order if kind in kinds), "vectors") if metrics else None


def _built_in() -> dict[str, Metric]:
    plugins = discovery.built_in_plugins()
    return {name: Metric(name, spec, plugin) for plugin in plugins for name, spec in plugin.metrics.items()}


def _find(item: Any, given: Sequence[str] = ()) -> Metric:
    if isinstance(item, Metric):
        return item
    if callable(item):
        return Metric(getattr(item, "__name__", type(item).__name__).strip("<>"), _FUNCTION, item)
    place, colon, name = str(item).strip().rpartition(":")
    if colon and place and name:
        if place.endswith(".py"):
            functions.must_exist(Path(place))
        return Metric(name, _FUNCTION, f"{place}:{name}")
    if name.lower() in _built_in():
        return _built_in()[name.lower()]
    known = {metric.name: metric for metric in all_metrics()}
    if name in known:
        return known[name]
    remedy = suggest(name, [*given, *known], f"Choose from {', '.join([*given, *known])}, or write file.py:function.")
    if endings := [full for full in known if full.endswith(f"/{name}")]:
        remedy = f"Did you mean {' or '.join(endings)}?"
    raise UsageError(f"There is no metric named {item}.", remedy, code="unknown-metric")
