"""Turn what the user named into modules or exported programs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from etx.data import samples
from etx.data.replay import Replay
from etx.errors import UsageError, boundary
from etx.job import check_model
from etx.job.group import MethodGroup
from etx.job.method import MethodSource
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.registry.active import scheme_owner
from etx.registry.functions import find_function, must_exist
from etx.spec.context import Context
from etx.spec.records import Model
from etx.steps.capture import torchscript

_FORMS = "MODEL is demo:digits, file.py:factory, package.module:factory, model.pt2, TorchScript, or a plugin's scheme."


def load(plan: Plan, recorder: Recorder) -> list[MethodSource]:
    """Load the model, and return each of its methods. The user's settings override the model's own."""
    request, context = plan.request, plan.context
    recorder.progress("Loading the model")
    given = {
        "example_inputs": request.example_inputs,
        "calibration": request.calibration,
        "evaluation": request.evaluation,
        "dynamic_shapes": request.dynamic_shapes,
    }
    model = _resolve(request.model, request.model_options, context)
    if request.model_options and not scheme_owner(request.model):
        if model.preprocess is None:
            raise UsageError(
                "Model options apply only to a model that a plugin loads, or that brings its preprocessing.",
                "Drop them.",
                code="bad-option",
            )
        model = dataclasses.replace(model, reader_options={**model.reader_options, **request.model_options})
    given = {key: getattr(model, key) if value is None else value for key, value in given.items()}
    group = check_model.group_of(model, given, plan)
    if group.source:
        given |= dict.fromkeys(("calibration", "evaluation"))
        model = dataclasses.replace(model, calibration=None, evaluation=None, builtin_samples=None)
    if not isinstance(model.module, Mapping):
        source = _method_source("forward", model, given, group)
        return [dataclasses.replace(source, input_shapes=request.input_shapes, dynamic_axes=request.dynamic_axes)]
    if not model.module or not all(isinstance(name, str) and name for name in model.module):
        raise UsageError(
            "A dict of methods needs at least one, each under a name.",
            'For example {"encode": encoder}.',
            code="bad-model",
        )
    if request.input_shapes or request.dynamic_axes:
        raise UsageError("--input and --dynamic apply to a single method.", "Export several methods from Python.")
    for key, value in given.items():
        if value is not None and (not isinstance(value, Mapping) or not set(value) <= set(model.module)):
            names = ", ".join(model.module)
            raise UsageError(f"With several methods, {key} must be a dict by method name.", f"The names are: {names}.")
    return [
        _method_source(
            name,
            _resolve(part, request.model_options, context),
            {key: (value or {}).get(name) for key, value in given.items()},
            group,
        )
        for name, part in model.module.items()
    ]


def _method_source(name: str, model: Model, given: dict[str, Any], group: MethodGroup) -> MethodSource:
    module = model.module
    if isinstance(module, torch.jit.ScriptModule):
        model = dataclasses.replace(model, module=torchscript.Wrapper(module))
    elif not isinstance(module, torch.nn.Module | ExportedProgram):
        raise UsageError(
            f"The model is a {type(module).__name__}, not a torch.nn.Module or an ExportedProgram.",
            "Give an eager module. A factory returns one, or (module, example_inputs).",
            code="bad-model",
        )
    model = dataclasses.replace(model, **{key: value for key, value in given.items() if value is not None})
    samples.check_source("calibration", model.calibration)
    samples.check_source("evaluation", model.evaluation)
    if isinstance(model.calibration, Iterator):
        model = dataclasses.replace(model, calibration=Replay(model.calibration))
    return MethodSource(name, model, model.dynamic_shapes, group=group)


def _resolve(model: Any, options: Mapping[str, Any], context: Context) -> Model:
    if isinstance(model, str | Path):
        model = _load_by_name(str(model), options, context)
    if isinstance(model, tuple) and len(model) == 2:
        return Model(*model)
    return model if isinstance(model, Model) else Model(model)


def _load_by_name(text: str, options: Mapping[str, Any], context: Context) -> Any:
    if text.lower().endswith(".pt2"):
        must_exist(Path(text))
        with boundary(
            f"{text} could not be loaded",
            "Save it with torch.export.save, on this torch.",
            UsageError,
            code="bad-model",
        ):
            return torch.export.load(text)
    if torchscript.is_saved_at(text):
        with boundary(
            f"The TorchScript file {text} could not be loaded", "Save it anew.", UsageError, code="bad-model"
        ):
            return torch.jit.load(text, map_location="cpu")
    scheme, colon, reference = text.partition(":")
    if not colon:
        hint = f"Name the function that builds the model, as in {text}:model." if text.endswith(".py") else _FORMS
        raise UsageError(f"{text} does not name a model.", hint, code="bad-model")
    if owner := scheme_owner(text):
        if options and not owner.takes("load_model", "options"):
            raise UsageError(f"{scheme}: models take no options.", "Drop them.", code="bad-option")
        return owner.call(
            "load_model", UsageError, scheme=scheme, reference=reference, options=options, context=context
        )
    factory = find_function(text, _FORMS)
    if isinstance(factory, torch.nn.Module | ExportedProgram):
        return factory
    with boundary(
        f"The factory {text} failed", "Correct it, so that it returns the model.", UsageError, code="bad-model"
    ):
        return factory()
