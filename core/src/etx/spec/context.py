"""The ``Context`` tells a hook about the running export, and collects the hook's warnings and notes."""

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
    """The data and the progress callback that ``Context`` offers to the passes of one method."""

    samples: Callable[[], Iterator[tuple[torch.Tensor, ...]]] = lambda: iter(())
    float_weights: Sequence[torch.Tensor] = ()
    progress: Callable[[str, int, int], None] = lambda step, done, total: None
    example: tuple[torch.Tensor, ...] = ()


@dataclass(kw_only=True)
class Context:
    """A context describes one export to its hooks, and collects their warnings and notes.

    - ``recipe`` is the recipe's full name, and ``options`` are its validated options.
    - ``passes`` names every pass of this export.
    - ``method`` names the method that is being transformed. It is None inside a backend's lowering.
    - ``will_train`` is true if the pass's graph will be trained, and so must keep its dropout and its parameters.
    - ``keep_float`` and ``keep_on_cpu`` are the user's globs of modules.
    - ``fit_on`` is the torch device on which a pass should do its heavy arithmetic.
    - ``state`` is scratch space that lives as long as the export. Use your plugin's prefix as the key.
    - ``fallback`` lists the operators that stayed on the CPU, as the manifest does. It is filled by lowering.
    - ``largest_outlier`` is how many times larger than the rest one value is in verification's outlier probe. Lower it
      if your pass or backend spreads such a value's rounding error to unrelated results. The manifest records that.
    - ``methods`` gives a pass the names of all methods.
    - ``shares_tensors`` tells a pass that another method shares some of this method's layers or state. Weights that
      were fitted to each method's own samples would then be stored twice.
    - ``came_quantized`` tells a pass that the user has quantized the graph with PT2E. The pass must keep its numbers.
    """

    recipe: str = "custom"
    options: Options = field(default_factory=Options)
    passes: tuple[str, ...] = ()
    method: str | None = None
    will_train: bool = False
    keep_float: tuple[str, ...] = ()
    keep_on_cpu: tuple[str, ...] = ()
    fit_on: str = "cpu"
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
        """Yield the calibration samples, as flat inputs of the graph, to an ``aten`` or ``quantized`` pass.

        Samples are read one at a time, and each call starts from the first. Those held out for verification are left
        out. The example input is yielded only if the user has asked to calibrate on it.
        """
        return self._supplies.samples()

    def example(self) -> tuple[torch.Tensor, ...]:
        """Return the input that the graph was traced with, to an ``aten`` or ``quantized`` pass. It may be made up."""
        return self._supplies.example

    def float_weights(self) -> Sequence[torch.Tensor]:
        """Return, to a ``quantized`` pass, float tensors that include the originals of the quantized weights."""
        return self._supplies.float_weights

    def progress(self, step: str, done: int, total: int) -> None:
        """Show the user that ``done`` of the ``total`` parts of a long step are finished."""
        self._supplies.progress(step, done, total)

    def keeps_float(self, node: Node) -> bool:
        """Tell whether the user's ``keep_float`` globs match ``node``. If so, a pass must not quantize it."""
        from etx.graph import module_globs

        return module_globs.in_modules(node, self.keep_float)

    def keeps_on_cpu(self, node: Node) -> bool:
        """Tell whether ``node`` must stay on the CPU. If so, a pass must not give it a backend-only operator."""
        from etx.graph import module_globs, stays_on_cpu

        return stays_on_cpu(node) or module_globs.in_modules(node, self.keep_on_cpu)

    def warn(self, message: str, *, code: str = EtxWarning.code, private: str = "") -> None:
        """Warn the user once, and record the warning in the manifest.

        Start a ``code`` of your own with your plugin's prefix and a slash. The manifest is shipped with the program, so
        put the names of the user's files in ``private``, which is shown only to the user.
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
    """Run this export's ``delegate`` passes on one partition. A backend calls this from its own lowering.

    If ``only`` is given, just the passes with those full names run, so a backend can run different passes at different
    points. Outside an etx export, the program is returned unchanged.
    """
    run = delegate_stage.get()
    return run(program, only) if run else program
