"""The hooks. An implementation may leave out arguments that it does not need, and gives none a default.

A plugin's entry module must not import torch: heavy imports go inside the hooks that need them.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import click
    from torch.export import ExportedProgram

    from etx.graph import PassResult
    from etx.spec.context import Context
    from etx.spec.metrics import Kind, MetricSpec
    from etx.spec.recipe import ExportRecipe
    from etx.spec.records import Check, Model, Options, PassSpec, RecipeSpec, Runner, RunnerSpec

API_VERSION = 1

hookspec = pluggy.HookspecMarker("etx")
hookimpl = pluggy.HookimplMarker("etx")


@hookspec
def get_supported_recipes() -> Iterable[RecipeSpec]:
    """List recipes: ``return [etx.RecipeSpec(name="fp32", summary="Acme NPU, float")]``."""


@hookspec
def check_recipe(name: str, options: Options) -> Iterable[Check]:
    """Say, quickly and without torch, what your recipe needs on this machine.

    ``return [etx.Check("Acme SDK", ok=bool(shutil.which("acmec")), remedy="Install the Acme SDK.")]``
    """


@hookspec
def create_recipe(name: str, options: Options) -> ExportRecipe:
    """Build a fresh recipe. ``name`` has no prefix, and ``options`` have been validated.

    ``return etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[AcmePartitioner()]))``
    """


@hookspec
def get_supported_passes() -> Iterable[PassSpec]:
    """List passes: ``return [etx.PassSpec(name="tidy", summary="Drop no-op casts", stage="aten")]``."""


@hookspec
def transform_graph(name: str, program: ExportedProgram, context: Context) -> PassResult | ExportedProgram:
    """Run your pass ``name`` on one method, in place or not: ``return etx.graph.make_pass(RULE)(program, context)``.

    A ``PassResult`` says what the pass did and declined. A bare program has changed if a node or a weight is new.
    """


@hookspec
def create_runner(name: str, options: Options, context: Context | None) -> Runner | None:
    """Supply a runner for programs of your recipe: ``return etx.Runner("acme-simulator", load)``.

    ``context`` is the export that is being verified, or None for a saved program. With no runner, the host's
    ExecuTorch runtime is used if it has the program's backends.
    """


@hookspec
def get_supported_runners() -> Iterable[RunnerSpec]:
    """List runners for ``--runner``: ``return [etx.RunnerSpec(name="board", summary="Acme's board, over USB")]``."""


@hookspec
def check_runner(name: str, options: Options) -> Iterable[Check]:
    """As ``check_recipe``, for your runner ``name``. For a listing, an option that has no default is not set."""


@hookspec
def create_named_runner(name: str, options: Options, progress: Callable[[str], None]) -> Runner:
    """Prepare your runner ``name``, for programs of any recipe: ``return etx.Runner(name, load)``.

    It is called before any slow step, so build or connect here, and tell ``progress`` what takes long.
    """


@hookspec
def describe_program(name: str, programs: Mapping[str, ExportedProgram], context: Context) -> Mapping[str, Any] | None:
    """Add figures about the lowered methods to the manifest: ``return {"estimates": {"cycles": 1200}}``.

    ``estimates`` keeps its name, and ``checks`` names what you have verified yourself, for the summary.
    ``dequantized_weights`` is how many quantized weights you stored as floats, which then do not count as quantized.
    Other keys go under ``backend``.
    """


@hookspec
def describe_serialized(
    name: str, buffer: bytes, planned_bytes: Mapping[str, Sequence[int]], context: Context
) -> Mapping[str, Any] | None:
    """Add figures that only serialization gives: ``return {"estimates": {"rom_bytes": len(buffer)}}``.

    ``buffer`` is the file's content, and ``planned_bytes`` has the size of each memory-planned buffer, by method. The
    keys join those of ``describe_program``. It is called before verification, and may raise to refuse the program.
    """


@hookspec
def get_model_schemes() -> Iterable[str]:
    """List the schemes of MODEL strings that you load: ``return ["zoo"]`` for ``zoo:resnet``."""


@hookspec
def load_model(scheme: str, reference: str, options: Mapping[str, Any], context: Context) -> Model:
    """Load ``scheme:reference``: ``return etx.Model(zoo.load(reference), (torch.zeros(1, 3, 8, 8),))``.

    ``options`` are the user's model options, unchecked, and text if they come from the command line.
    """


@hookspec
def get_reusable_model_options(scheme: str) -> Iterable[str]:
    """List the model options that a manifest may keep, and ``etx verify`` may take from it: ``return ["task"]``.

    Anyone can write a manifest. Leave out each option that runs code, names a file or a host, or holds a secret.
    """


@hookspec
def load_samples(
    path: Path, model: Model, inputs: Sequence[Mapping[str, Any]], context: Context, scored_as: Kind | None
) -> Iterable[Any] | None:
    """Read samples that are not arrays, or return None if ``path`` is not yours. ``inputs`` are as in the manifest.

    ``return (encode(line) for line in lines(path)) if path.suffix == ".txt" else None``

    ``scored_as`` is what the user's metrics take, if there are any. Then give each sample as an ``etx.Labelled``, with
    its labels unless that is ``vectors``, and leave a last batch short.
    """


@hookspec
def get_supported_metrics() -> Iterable[MetricSpec]:
    """List metrics: ``return [etx.MetricSpec(name="recall", summary="Mean recall", takes="classes")]``."""


@hookspec
def compute_metric(name: str, predictions: Any, labels: Any) -> float:
    """Work out your metric ``name``: ``return recall_score(labels, predictions.argmax(1), average="macro")``.

    It is called for the float model and the program, and then on samples drawn again from theirs, for an interval.
    """


@hookspec
def time_generation(program: Any, seconds: float) -> Mapping[str, Any] | None:
    """For ``etx bench``, time a generating program whose methods you know how to call, or return None.

    ``program`` is an ``etx.Program``.
    ``return {"decode_tokens_per_second": 90.0, "inputs": [token, position]}``. ``inputs`` are those of one step of the
    manifest's ``logits_method``, which is then profiled. The other keys are shown.
    """


@hookspec
def get_commands() -> Iterable[click.Command]:
    """Add commands to ``etx``: ``return [flash]``, where ``flash`` is a click command."""
