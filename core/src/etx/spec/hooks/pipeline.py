"""The hooks by which a plugin takes part in an export, in the order in which an export calls them.

They go to the export's active plugins and to no other: see ``etx.registry.active``. A hook whose name starts with
``wrap_`` calls ``proceed`` to have the step done, and may act before and after it.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from etx.spec.hooks.markers import hookspec

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from torch.export import ExportedProgram
    from torch.nn import Module

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder
    from etx.job.selection import Selection
    from etx.spec.extensions import CaptureRewrite, OutputAligner
    from etx.spec.recipe import ExportRecipe
    from etx.spec.records import Model
    from etx.steps.capture.inputs import Example


@hookspec
def export_scope(plan: Plan) -> AbstractContextManager[Any] | None:
    """Return a context manager that is entered before the model is loaded, and left when the work is done."""


@hookspec
def tracing_scope(module: Module, model: Model, example: Example) -> AbstractContextManager[Any] | None:
    """Return a context manager that is entered while ``torch.export`` traces ``module``, a copy of the user's."""


@hookspec
def get_capture_rewrites(recipe: ExportRecipe) -> Iterable[CaptureRewrite]:
    """List the operators that you replace at capture: ``return [etx.CaptureRewrite([aten.foo.default], rewrite)]``."""


@hookspec
def finish_step(step: str, method: Method, plan: Plan, recorder: Recorder, samples: Selection) -> Method | None:
    """Check or change one method after ``step``, which is ``trace``, ``capture``, ``rewrite`` or ``quantize``.

    Edit ``method.program`` in place, or return ``dataclasses.replace(method, program=...)``. Use a pass instead for a
    change that users should be able to skip.
    """


@hookspec
def create_output_aligners(method: Method) -> Iterable[OutputAligner] | None:
    """Say how to compare the outputs of a captured method, if two right results can differ: ``return [Signs()]``."""


@hookspec
def convert_to_edge(
    programs: Mapping[str, ExportedProgram], partitioners: Sequence[Any], config: Any, plan: Plan
) -> Mapping[str, ExportedProgram] | None:
    """Convert every method to the Edge dialect in your own way, or return None. The first answer is taken."""


@hookspec
def finish_lowering(method: Method, manager: EdgeProgramManager, plan: Plan, recorder: Recorder) -> Method | None:
    """Edit ``manager.exported_program(method.name)`` in place, after the partitioners and before serialization."""
