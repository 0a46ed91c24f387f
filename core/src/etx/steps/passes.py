"""Run passes: named ones through their plugins, and a recipe's own pass objects."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra import pass_base

from etx._compat import executorch_compat
from etx.errors import EtxError, ExportError, boundary
from etx.graph import PassResult, programs
from etx.job.method import Method, PassReport
from etx.job.recorder import Recorder
from etx.registry.catalog import PassEntry, find_pass
from etx.spec.context import Context


def run_passes(
    method: Method, passes: Iterable[Any], context: Context, recorder: Recorder, will_train: bool = False
) -> Method:
    """Run the passes in order and return the new method. Each is a ``PassEntry``, a full name, or a pass object."""
    context.method, context.will_train = method.name, will_train
    try:
        for item in passes:
            method = _run_one(method, find_pass(item) if isinstance(item, str) else item, context, recorder)
    finally:
        context.method, context.will_train = None, False
    return method


def _run_one(method: Method, item: Any, context: Context, recorder: Recorder) -> Method:
    free, before = programs.dynamic_sizes(method.program), programs.Snapshot(method.program)
    pass_name = item.name if isinstance(item, PassEntry) else None
    name = pass_name or getattr(item, "__name__", type(item).__name__)
    with _blame_pass(pass_name):
        if isinstance(item, PassEntry):
            recorder.progress(f"Running {name}")
            program, report = _run_named(item, method.program, before, context)
            method = replace(method, pass_reports=(*method.pass_reports, report))
        else:
            with boundary(f"The pass {name} failed", code="pass-failed"):
                program = _apply(item, method.name, method.program)
        if programs.dynamic_sizes(program) < free:
            raise ExportError(
                f"The pass {name} fixed a dynamic axis at the example's size.",
                "Skip that pass, or export with static shapes.",
                code="pass-failed",
            )
        # The pass's own report is ignored here, so that verification can also blame a pass that reports no change.
        return method.record_stage(f"the pass {name}", program, recorder, pass_name, before.differs_from(program))


@contextlib.contextmanager
def _blame_pass(pass_name: str | None) -> Iterator[None]:
    try:
        yield
    except EtxError as error:
        error.pass_name = error.pass_name or pass_name
        raise


def _run_named(
    entry: PassEntry, program: ExportedProgram, before: programs.Snapshot, context: Context
) -> tuple[ExportedProgram, PassReport]:
    result = entry.plugin.call("transform_graph", name=entry.spec.name, program=program, context=context)
    remedy = f"Skip it with --skip-pass {entry.name}, and report this to the makers of {entry.plugin.distribution}."
    result = as_result(result, before, entry.name, remedy)
    return result.program, PassReport(entry.name, result.status, result.declined)


def as_result(returned: Any, before: programs.Snapshot, name: str, remedy: str) -> PassResult:
    """Check what ``transform_graph`` returned, repair its bookkeeping, and return it as a ``PassResult``."""
    result = PassResult(returned, before.differs_from(returned)) if isinstance(returned, ExportedProgram) else returned
    if not isinstance(result, PassResult) or not isinstance(result.program, ExportedProgram):
        kind = type(getattr(result, "program", result)).__name__
        raise ExportError(f"The pass {name} returned {kind}, not an ExportedProgram.", remedy, code="pass-failed")
    with boundary(f"The pass {name} left an invalid graph", remedy, code="invalid-graph"):
        programs.repair(result.program)
    return result


def _apply(item: Any, method: str, program: ExportedProgram) -> ExportedProgram:
    """Apply a pass in any of the forms that ExecuTorch's recipes use."""
    from executorch.exir.pass_base import ExportedProgramPassBase

    if isinstance(item, ExportedProgramPassBase):
        return item(program).exported_program
    required = [
        p
        for p in inspect.signature(item).parameters.values()
        if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    if len(required) == 2:
        result = item(method, program)
        if isinstance(result, ExportedProgram):
            programs.repair(result)
            return result
        for made in result if isinstance(result, Iterable) else [result]:
            program = _apply(made, method, program)
        return program

    def on_module(module: GraphModule) -> pass_base.PassResult:
        result = item(module)
        # Whatever the pass reports, its graph is kept: some forget to say that they changed it.
        return pass_base.PassResult(getattr(result, "graph_module", result) or module, True)

    program = executorch_compat.transform(program, on_module)
    programs.repair(program)
    return program


class DelegateStage:
    """A backend calls this to run the ``delegate`` passes. ``reports`` has an entry for each run of a pass."""

    def __init__(self, entries: Sequence[PassEntry], context: Context, recorder: Recorder) -> None:
        self._entries, self._context, self._recorder = entries, context, recorder
        self.reports: list[PassReport] = []

    @property
    def never_run(self) -> list[str]:
        return [entry.name for entry in self._entries if all(report.name != entry.name for report in self.reports)]

    def __call__(self, program: ExportedProgram, only: Sequence[str] | None) -> ExportedProgram:
        for entry in self._entries:
            if only is None or entry.name in only:
                with _blame_pass(entry.name):
                    program, report = _run_named(entry, program, programs.Snapshot(program), self._context)
                    # A backend's own dialect is not one that the program's verifier knows.
                    self._recorder.dump(f"delegate-{entry.name}", f"the pass {entry.name}", program, validate=False)
                self.reports.append(report)
        return program
