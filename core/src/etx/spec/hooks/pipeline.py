"""The hooks by which a plugin takes part in an export, in the order in which an export calls them.

They go to the export's active plugins and to no other: see ``etx.registry.active``. A hook whose name starts with
``wrap_`` calls ``proceed`` to have the step done, and may act before and after it.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from etx.spec.hooks.markers import hookspec

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager
    from torch.export import ExportedProgram
    from torch.fx import GraphModule, Node
    from torch.nn import Module

    from etx.data.samples import Sample
    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder
    from etx.job.request import Floors, Request
    from etx.job.selection import Selection
    from etx.program.artifact import ExportResult
    from etx.spec.context import Context
    from etx.spec.extensions import CaptureRewrite, OutputAligner, ProbeSource, SampleSource, Scorer, Verifier
    from etx.spec.recipe import ExportRecipe
    from etx.spec.records import Model
    from etx.steps.capture.inputs import Example


@hookspec
def wrap_export(
    request: Request, context: Context, progress: Callable[[str], None], proceed: Callable[[], ExportResult]
) -> ExportResult:
    """Surround the whole export, before torch is imported: ``return proceed()``, or a result that you have stored."""


@hookspec
def prepare_request(request: Request) -> Request | None:
    """Refuse the user's arguments, or return them changed with ``dataclasses.replace``. It must import no torch."""


@hookspec
def export_scope(plan: Plan) -> AbstractContextManager[Any] | None:
    """Return a context manager that is entered before the model is loaded, and left when the work is done."""


@hookspec
def check_model(model: Model, request: Request, first_samples: Mapping[str, Sequence[Any]]) -> None:
    """Refuse a model that has just been loaded. ``model`` has the user's samples in the place of its own.

    Do not read those, since they may be an iterator. ``first_samples`` has at most one for ``calibration`` and for
    ``evaluation``, as the user gave it.
    """


@hookspec
def create_sample_source(
    model: Model, request: Request, first_samples: Mapping[str, Sequence[Any]]
) -> SampleSource | None:
    """Take over the reading of samples, if each is more than one call of one method. The first answer is taken."""


@hookspec
def transform_module(module: Module, plan: Plan, recorder: Recorder) -> None:
    """Change ``module`` in place before it is traced. It is a copy, and verification compares with the original."""


@hookspec
def tracing_scope(module: Module, model: Model, example: Example) -> AbstractContextManager[Any] | None:
    """Return a context manager that is entered while ``torch.export`` traces ``module``, a copy of the user's."""


@hookspec
def wrap_tracing(module: Module, proceed: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Surround ``torch.export``, inside the tracing scopes. If it fails, you may change something and proceed again."""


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
def check_methods(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> None:
    """Refuse the captured methods before any slow step."""


@hookspec
def wrap_build(
    methods: list[Method], plan: Plan, recorder: Recorder, proceed: Callable[[], ExportResult]
) -> ExportResult:
    """Surround everything that follows capture. Read ``methods`` before ``proceed()``, which empties that list."""


@hookspec
def wrap_calibration(
    method: Method,
    plan: Plan,
    recorder: Recorder,
    samples: Selection,
    proceed: Callable[[], tuple[Method, GraphModule]],
) -> tuple[Method, GraphModule]:
    """Surround PT2E's calibration. ``proceed()`` gives the method, and its graph with the observers filled."""


@hookspec
def choose_float_nodes(
    module: GraphModule, first_samples: Callable[[], Sequence[Sample]], plan: Plan
) -> Iterable[Node]:
    """Name the nodes to leave in float, in a graph that the recipe's quantizer has just annotated."""


@hookspec
def wrap_lowering(
    methods: list[Method], plan: Plan, recorder: Recorder, proceed: Callable[[], ExportResult]
) -> ExportResult:
    """Surround the lowering, serialization and verification of the quantized methods.

    ``proceed()`` empties the list ``methods``, to free their memory. To try again, fill it and call that once more.
    """


@hookspec
def convert_to_edge(
    programs: Mapping[str, ExportedProgram], partitioners: Sequence[Any], config: Any, plan: Plan
) -> Mapping[str, ExportedProgram] | None:
    """Convert every method to the Edge dialect in your own way, or return None. The first answer is taken."""


@hookspec
def finish_lowering(method: Method, manager: EdgeProgramManager, plan: Plan, recorder: Recorder) -> Method | None:
    """Edit ``manager.exported_program(method.name)`` in place, after the partitioners and before serialization."""


@hookspec
def edit_program(buffer: bytes, plan: Plan) -> bytes | None:
    """Return other bytes for the serialized program. They are what is described, verified and saved."""


@hookspec
def prepare_verification(methods: Sequence[Method], plan: Plan, recorder: Recorder) -> Sequence[Method] | None:
    """Return the lowered methods changed with ``dataclasses.replace``, before the program is compared with them."""


@hookspec
def wrap_verification(
    buffer: bytes, methods: Sequence[Method], proceed: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """Surround the verification of a new or a saved program. ``proceed(buffer=...)`` runs other bytes in its place."""


@hookspec
def create_probe_source(method: Method) -> ProbeSource | None:
    """Supply further inputs on which to verify ``method``, such as those that its samples are known to leave out."""


@hookspec
def create_scorer(method: Method, methods: Sequence[Method], floors: Floors, context: Context) -> Scorer | None:
    """Supply a scorer, which is shown the model's and the program's outputs for each sample of ``method``."""


@hookspec
def create_verifier(methods: Sequence[Method], floors: Floors) -> Verifier | None:
    """Supply a check of the whole program, which runs after the usual comparison or in its place."""


@hookspec
def describe_export(methods: Sequence[Method], verification: Mapping[str, Any], plan: Plan) -> Mapping[str, Any] | None:
    """Add keys to the manifest: ``return {"acme": {"license": "MIT"}}``. A key of the core's cannot be replaced."""
