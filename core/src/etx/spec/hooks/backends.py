"""The hooks of a backend: its recipes, passes and runners. Each call goes to the plugin that owns the name."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etx.spec.hooks.markers import hookspec

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult
    from etx.spec.context import Context
    from etx.spec.recipe import ExportRecipe
    from etx.spec.records import Check, Options, PassSpec, RecipeSpec, Runner, RunnerSpec


@hookspec
def get_supported_recipes() -> Iterable[RecipeSpec]:
    """List your recipes: ``return [etx.RecipeSpec(name="fp32", summary="Acme NPU, float")]``."""


@hookspec
def check_recipe(name: str, options: Options) -> Iterable[Check]:
    """Say what your recipe needs on this machine. Listings call this, so it must be quick and import no torch.

    ``return [etx.Check("Acme SDK", ok=bool(shutil.which("acmec")), remedy="Install the Acme SDK.")]``
    """


@hookspec
def create_recipe(name: str, options: Options) -> ExportRecipe:
    """Build a fresh recipe. ``name`` has no prefix, and ``options`` have been validated.

    ``return etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[AcmePartitioner()]))``
    """


@hookspec
def get_supported_passes() -> Iterable[PassSpec]:
    """List your passes: ``return [etx.PassSpec(name="tidy", summary="Drop no-op casts", stage="aten")]``."""


@hookspec
def transform_graph(name: str, program: ExportedProgram, context: Context) -> PassResult | ExportedProgram:
    """Run your pass ``name`` on one method, in place or not: ``return etx.graph.make_pass(RULE)(program, context)``.

    A ``PassResult`` says what the pass did and declined. A bare program counts as changed if a node or a weight is new.
    """


@hookspec
def create_runner(name: str, options: Options, context: Context | None) -> Runner | None:
    """Supply a runner for the programs of your recipe: ``return etx.Runner("acme-simulator", load)``.

    ``context`` is the export that is being verified, or None for a saved program. If you supply no runner, etx uses the
    host's ExecuTorch runtime, provided that it has the program's backends.
    """


@hookspec
def get_supported_runners() -> Iterable[RunnerSpec]:
    """List runners for ``--runner``: ``return [etx.RunnerSpec(name="board", summary="Acme's board, over USB")]``."""


@hookspec
def check_runner(name: str, options: Options) -> Iterable[Check]:
    """Say what your runner needs, as ``check_recipe`` does. In a listing, an option that has no default is not set."""


@hookspec
def create_named_runner(name: str, options: Options, progress: Callable[[str], None]) -> Runner:
    """Prepare your runner ``name``, for programs of any recipe: ``return etx.Runner(name, load)``.

    etx calls this before any slow step, so build or connect here. Tell ``progress`` about whatever takes long.
    """


@hookspec
def describe_program(name: str, programs: Mapping[str, ExportedProgram], context: Context) -> Mapping[str, Any] | None:
    """Add figures about the lowered methods to the manifest: ``return {"estimates": {"cycles": 1200}}``.

    The key ``estimates`` keeps its name in the manifest. ``checks`` names what you have verified yourself, for the
    summary. ``dequantized_weights`` is the number of quantized weights that you stored as floats, which then do not
    count as quantized. Any other key goes under ``backend``.
    """


@hookspec
def describe_serialized(
    name: str, buffer: bytes, planned_bytes: Mapping[str, Sequence[int]], context: Context
) -> Mapping[str, Any] | None:
    """Add figures that only serialization gives: ``return {"estimates": {"rom_bytes": len(buffer)}}``.

    ``buffer`` is the file's content, and ``planned_bytes`` has the size of each memory-planned buffer, by method. The
    keys join those of ``describe_program``. This runs before verification, and may raise to refuse the program.
    """
