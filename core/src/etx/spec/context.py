"""What a hook may know about, and say to, the export that is running."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from etx.errors import EtxWarning
from etx.spec.records import Options

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram
    from torch.fx import Node


@dataclass(frozen=True)
class PassInputs:
    """What the pipeline lends to the passes of one method."""

    samples: Callable[[], Iterator[tuple[torch.Tensor, ...]]] = lambda: iter(())
    float_weights: Sequence[torch.Tensor] = ()
    progress: Callable[[str, int, int], None] = lambda step, done, total: None
    example: tuple[torch.Tensor, ...] = ()


@dataclass(kw_only=True)
class Context:
    """One export, as hooks see it.

    ``recipe`` is the full name and ``options`` its validated options. ``passes`` names every pass of this
    export. ``method`` is the method being transformed, or None inside a backend's lowering. ``will_train`` is
    set for a pass whose graph is yet to be trained, and so needs its dropout and its parameters. ``state`` is
    scratch space that lives as long as the export; key it by your prefix. Once the methods are lowered,
    ``fallback`` lists the operators that stayed on the CPU, as the manifest does.

    A pass is also told the names of all ``methods``, and whether another has some of this one's layers or state:
    with ``shares_tensors``, weights that were fitted to each method's samples would be stored twice. With
    ``came_quantized``, the user has quantized the graph with PT2E, and a pass must keep its numbers.

    Verification tries an input with one value ``largest_outlier`` times the rest. A pass or a backend that is known
    to spread the rounding of such a value to results that do not read it lowers that, and the manifest then says so.
    """

    recipe: str = "custom"
    options: Options = field(default_factory=Options)
    passes: tuple[str, ...] = ()
    method: str | None = None
    will_train: bool = False
    keep_float: tuple[str, ...] = ()
    keep_on_cpu: tuple[str, ...] = ()
    state: dict[str, Any] = field(default_factory=dict)
    fallback: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    largest_outlier: float = 1e9
    methods: tuple[str, ...] = ()
    shares_tensors: bool = False
    came_quantized: bool = False
    _supplies: PassInputs = field(default_factory=PassInputs, repr=False)
    _lines: dict[str, str] = field(default_factory=dict, repr=False)
    _warning_codes: dict[str, str] = field(default_factory=dict, repr=False)
    _without_private: dict[str, str] = field(default_factory=dict, repr=False)

    def samples(self) -> Iterator[tuple[torch.Tensor, ...]]:
        """For an ``aten`` or ``quantized`` pass: calibration inputs, each as the graph takes them, read one at a time.

        Each call starts again, and leaves out those that are held out to verify on. It gives the example only if
        the user has asked to calibrate on that.
        """
        return self._supplies.samples()

    def example(self) -> tuple[torch.Tensor, ...]:
        """For the same passes: the input that the graph was traced with. It may be made up."""
        return self._supplies.example

    def float_weights(self) -> Sequence[torch.Tensor]:
        """For a ``quantized`` pass: the tensors from which the graph's integers were rounded, among others."""
        return self._supplies.float_weights

    def progress(self, step: str, done: int, total: int) -> None:
        """Tell the user how far a long step is."""
        self._supplies.progress(step, done, total)

    def keeps_float(self, node: Node) -> bool:
        """Whether the user's ``keep_float`` globs name this node. A pass that quantizes must then leave it."""
        from etx.graph import module_globs

        return module_globs.in_modules(node, self.keep_float)

    def keeps_on_cpu(self, node: Node) -> bool:
        """The same for ``keep_on_cpu``. A pass must then not give it an operator that only the backend can run."""
        from etx.graph import module_globs, stays_on_cpu

        return stays_on_cpu(node) or module_globs.in_modules(node, self.keep_on_cpu)

    def warn(self, message: str, *, code: str = EtxWarning.code, private: str = "") -> None:
        """Warn the user once, and record it in the manifest. Start a code of your own with your prefix and a slash.

        The manifest is shipped. So put the names of the user's files in ``private``, which only the user is shown.
        """
        if (shown := f"{message} {private}" if private else message) not in self.warnings:
            self.warnings.append(shown)
            self._warning_codes[shown], self._without_private[shown] = code, message

    def note(self, message: str) -> None:
        """Add a fact about the program to the summary and the manifest."""
        if message not in self.notes:
            self.notes.append(message)


DelegateStage = Callable[["ExportedProgram", Sequence[str] | None], "ExportedProgram"]
delegate_stage: ContextVar[DelegateStage | None] = ContextVar("delegate_stage", default=None)


def run_delegate_passes(program: ExportedProgram, only: Sequence[str] | None = None) -> ExportedProgram:
    """Run this export's ``delegate`` passes on one partition. A backend calls it from its own lowering.

    ``only`` narrows the call to these full names, for a backend that runs different passes at different
    points. Outside an etx export the program is returned as it is.
    """
    run = delegate_stage.get()
    return run(program, only) if run else program
