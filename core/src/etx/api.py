"""This module defines the public functions ``etx.export`` and ``etx.known_answers``."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etx.errors import EtxWarning
from etx.job.request import Request
from etx.pipeline.start import start
from etx.program import manifest as manifests
from etx.program.artifact import ExportResult
from etx.progress.display import Progress
from etx.registry import catalog, versions
from etx.registry.active import ActivePlugins, installed_owners
from etx.runtime.runners import get_runner
from etx.spec.context import Context
from etx.spec.recipe import ExportRecipe
from etx.spec.records import Call, Runner


def export(
    model: Any,
    example_inputs: Any = None,
    recipe: str | ExportRecipe | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    cpu_recipe: str | ExportRecipe | None = None,
    calibration: Any = None,
    evaluation: Any = None,
    max_samples: int | None = None,
    model_options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    passes: Sequence[str] = (),
    skip_passes: Sequence[str] = (),
    plugins: Sequence[str] = (),
    keep_float: Sequence[str] = (),
    keep_on_cpu: Sequence[str] = (),
    train: Callable[[Any], object] | None = None,
    fit_on: str = "cpu",
    verify: bool = True,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    metrics: Sequence[str | Callable[..., float]] = (),
    max_drop: Mapping[str, float] | None = None,
    runner: str | Runner | None = None,
) -> ExportResult:
    """Export ``model`` with ``recipe`` and verify the result. The model is left as it was.

    Args:
        model: A module, an ``ExportedProgram``, a MODEL string, or a dict of method names to these. With a
            dict, ``example_inputs``, ``calibration``, ``evaluation`` and ``dynamic_shapes`` are dicts too.
            Or an ``etx.Model`` around any of these.
        example_inputs: A tuple, or a dict of keyword arguments. Each sample has the same form.
        recipe: A name that ``list_recipes`` gives, an alias, or an ``ExportRecipe``, ours or ExecuTorch's.
        options: The options of a recipe that is given by name.
        cpu_recipe: A second recipe, which takes what the first leaves on the CPU.
        calibration: Samples for static quantization, as an iterable or a path. They are read once.
            A sample may also be a list of ``etx.Call``, across methods. ``"example"`` asks for the example alone.
        evaluation: Samples for verification. The default is the first calibration samples, else the example.
        max_samples: The most samples to read from each of the two.
        model_options: For the plugin that loads a MODEL string, such as ``{"task": "embedding"}``.
        dynamic_shapes: As for ``torch.export.export``. Every dynamic axis needs an upper bound.
        passes: Passes to run besides the recipe's own.
        skip_passes: Passes of the recipe to leave out.
        plugins: The prefixes of further plugins that take part in the export, such as one for a kind of model.
        keep_float: Globs of modules to leave unquantized, such as ``"encoder.layer.5.*"``.
        keep_on_cpu: Globs of modules to leave undelegated. A glob that matches nothing is an error.
        train: For quantization-aware training. It is called with the model to train in place.
        fit_on: Where the fitting passes compute: ``"cpu"``, ``"cuda"``, ``"cuda:1"`` or ``"mps"``.
        verify: Whether to run the program and compare it with the model.
        min_sqnr: The lowest signal-to-noise ratio that passes, in dB.
        min_agreement: The lowest share of equal top-1 predictions that passes.
        max_kl: For a model that generates, the highest KL divergence that passes, in nats a token.
        metrics: What to measure for the model and the program: names such as ``"accuracy"``, or functions of the
            outputs and the labels. Samples bring their labels as ``etx.Labelled``, or in their files.
        max_drop: By a metric's name, the most by which the program may be worse than the model.
        runner: Where to verify the program: a runner's name, or what ``get_runner`` gives.

    Raises:
        EtxError: With the cause and a remedy. What is merely suspect is issued as an ``EtxWarning``.
    """
    request = Request(
        model=model,
        example_inputs=example_inputs,
        recipe=recipe,
        options=options or {},
        calibration=calibration,
        evaluation=evaluation,
        max_samples=max_samples,
        model_options=model_options or {},
        dynamic_shapes=dynamic_shapes,
        passes=passes,
        skip_passes=skip_passes,
        plugins=plugins,
        keep_float=keep_float,
        keep_on_cpu=keep_on_cpu,
        cpu_recipe=cpu_recipe,
        train=train,
        fit_on=fit_on,
        verify=verify,
        min_sqnr=min_sqnr,
        min_agreement=min_agreement,
        max_kl=max_kl,
        metrics=metrics,
        max_drop=max_drop or {},
        runner=runner,
    )
    context = Context()
    with Progress() as progress:
        result = start(request, context, progress)
    for message in context.warnings:
        warnings.warn(EtxWarning(message, code=context._warning_codes.get(message)), stacklevel=2)
    return result


def known_answers(
    path: str | os.PathLike[str], inputs: str | os.PathLike[str] | None = None, runner: str | Runner | None = None
) -> list[Call]:
    """Run a few calls of a saved program in order, from its initial state, and return each call with its outputs.

    Inputs and outputs are flat tuples of tensors in the program's own dtypes. The calls are the first four samples in
    the file ``inputs``, and two made-up calls for each other method. If the program cannot run here, the outputs are
    those that its export recorded. If it recorded none, ``UnavailableError`` is raised.
    """
    buffer, manifest = manifests.read_artifact(Path(path))
    catalog.require("ExecuTorch", versions.checks())
    arguments = {
        "inputs": Path(inputs) if inputs else None,
        "runner": get_runner(runner) if isinstance(runner, str) else runner,
    }
    plugins = ActivePlugins.of((), installed_owners(manifest))
    return plugins.first_answer("get_known_answers", buffer=buffer, manifest=manifest, **arguments)
