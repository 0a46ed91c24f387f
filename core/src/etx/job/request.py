"""A ``Request`` holds what the user asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etx.spec.metrics import Kind

# Given in place of calibration samples, this word asks to calibrate on the example alone.
EXAMPLE = "example"


@dataclass(frozen=True)
class InputShape:
    """One ``--input`` flag. If ``dtype`` is None, the input has the dtype of the model's example, or else float32."""

    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


@dataclass(frozen=True)
class DynamicAxis:
    """A ``--dynamic`` flag."""

    name: str
    axis: int
    min: int
    max: int


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of ``etx.export``, and those that only the command line has."""

    model: Any
    example_inputs: Any = None
    recipe: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    cpu_recipe: Any = None
    calibration: Any = None
    evaluation: Any = None
    max_samples: int | None = None
    model_options: Mapping[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    passes: Sequence[str] = ()
    skip_passes: Sequence[str] = ()
    plugins: Sequence[str] = ()
    keep_float: Sequence[str] = ()
    keep_on_cpu: Sequence[str] = ()
    train: Callable[[Any], object] | str | None = None
    fit_on: str = "cpu"
    verify: bool = True
    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_kl: float | None = None
    # These are names or functions. The built-in that scores them replaces each with a record that has a ``max_drop``.
    metrics: Sequence[Any] = ()
    max_drop: Mapping[str, float] = field(default_factory=dict)
    # The kind of data that the metrics take, which decides the labels that a reader of samples looks for.
    scored_as: Kind | None = None
    # This is a runner's name or a ``Runner``. None leaves the choice to the recipe.
    runner: Any = None
    runner_options: Mapping[str, Any] = field(default_factory=dict)
    input_shapes: Sequence[InputShape] = ()
    dynamic_axes: Sequence[DynamicAxis] = ()
    debug: bool = False
    use_cache: bool = False
    # The path at which the command line will save the program.
    destination: Path | None = None
    # If this is true, verification uses only the samples that were held out from a search.
    hold_out: bool = False
    # The methods whose ``calibration`` was ``EXAMPLE``. None stands for all.
    calibrated_on_example: tuple[str | None, ...] = ()

    def __post_init__(self) -> None:
        given = self.calibration if isinstance(self.calibration, Mapping) else {None: self.calibration}
        if names := tuple(name for name, source in given.items() if isinstance(source, str) and source == EXAMPLE):
            others = {name: source for name, source in given.items() if name not in names}
            object.__setattr__(self, "calibration", others or None)
            object.__setattr__(self, "calibrated_on_example", names)

    def calibrates_on_example(self, method: str) -> bool:
        return None in self.calibrated_on_example or method in self.calibrated_on_example

    def floors(self, recipe_sqnr: float | None = None) -> Floors:
        return Floors(self.min_sqnr, self.min_agreement, recipe_sqnr, self.max_kl, self.metrics)


@dataclass(frozen=True)
class Floors:
    """The least accuracy that passes, as the user set it. ``recipe_sqnr`` applies if the user set no ``min_sqnr``."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    recipe_sqnr: float | None = None
    max_kl: float | None = None
    metrics: Sequence[Any] = ()

    @property
    def are_set(self) -> bool:
        budgets = (self.min_sqnr, self.min_agreement, self.max_kl, *(metric.max_drop for metric in self.metrics))
        return any(budget is not None for budget in budgets)
