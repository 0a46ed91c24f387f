"""Turn a PyTorch model into a verified ExecuTorch program, for any installed backend.

The names in ``__all__``, ``etx.graph`` and ``etx.testing`` are the public API; other submodules are not. Importing
this package never imports torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from etx._compat.patching import patch
from etx.errors import (
    EtxError,
    EtxWarning,
    ExportError,
    RunError,
    UnavailableError,
    UsageError,
    VerificationError,
)
from etx.job.flags import runner_flags
from etx.progress.display import Progress
from etx.registry.bridge import from_provider
from etx.registry.catalog import get_recipe, list_recipes
from etx.registry.delegates import find_delegate
from etx.runtime.runners import get_runner
from etx.runtime.simulator import simulator
from etx.spec.context import Context, run_delegate_passes
from etx.spec.extensions import (
    CaptureRewrite,
    OutputAligner,
    PairedOutputs,
    ProbeSource,
    SampleSource,
    Scorer,
    Verifier,
)
from etx.spec.hooks.delegates import Delegate
from etx.spec.hooks.markers import hookimpl
from etx.spec.metrics import Labelled, MetricSpec
from etx.spec.recipe import AOQuantizationConfig, ExportRecipe, LoweringRecipe, Mode, QuantizationRecipe
from etx.spec.records import Call, Check, Model, Options, PassSpec, RecipeSpec, Runner, RunnerSpec
from etx.spec.sizes import parse_size
from etx.sqnr import decibels

if TYPE_CHECKING:
    from etx.api import export, known_answers
    from etx.data.camera import CameraInput
    from etx.data.folders import files_in
    from etx.data.labels import spread_classes
    from etx.draft import Draft
    from etx.program.artifact import ExportResult
    from etx.program.saving.guard import check_folder
    from etx.program.saving.kinds import FileKind
    from etx.program.saving.sets import save_folder
    from etx.runtime.processes.pool import Task, WorkerPool
    from etx.runtime.program import Program, load

__all__ = [
    "AOQuantizationConfig",
    "Call",
    "CameraInput",
    "CaptureRewrite",
    "Check",
    "Context",
    "Delegate",
    "Draft",
    "EtxError",
    "EtxWarning",
    "ExportError",
    "ExportRecipe",
    "ExportResult",
    "FileKind",
    "Labelled",
    "LoweringRecipe",
    "MetricSpec",
    "Mode",
    "Model",
    "Options",
    "OutputAligner",
    "PairedOutputs",
    "PassSpec",
    "ProbeSource",
    "Program",
    "Progress",
    "QuantizationRecipe",
    "RecipeSpec",
    "RunError",
    "Runner",
    "RunnerSpec",
    "SampleSource",
    "Scorer",
    "Task",
    "UnavailableError",
    "UsageError",
    "VerificationError",
    "Verifier",
    "WorkerPool",
    "check_folder",
    "decibels",
    "export",
    "files_in",
    "find_delegate",
    "from_provider",
    "get_recipe",
    "get_runner",
    "hookimpl",
    "known_answers",
    "list_recipes",
    "load",
    "parse_size",
    "patch",
    "run_delegate_passes",
    "runner_flags",
    "save_folder",
    "simulator",
    "spread_classes",
]

_ON_FIRST_USE = {
    "CameraInput": "etx.data.camera",
    "check_folder": "etx.program.saving.guard",
    "Draft": "etx.draft",
    "export": "etx.api",
    "ExportResult": "etx.program.artifact",
    "FileKind": "etx.program.saving.kinds",
    "files_in": "etx.data.folders",
    "known_answers": "etx.api",
    "load": "etx.runtime.program",
    "Program": "etx.runtime.program",
    "save_folder": "etx.program.saving.sets",
    "spread_classes": "etx.data.labels",
    "Task": "etx.runtime.processes.pool",
    "WorkerPool": "etx.runtime.processes.pool",
}


def __getattr__(name: str) -> Any:
    if name in ("graph", "testing"):
        return importlib.import_module(f"etx.{name}")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'etx' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
