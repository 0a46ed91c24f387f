"""Check that a cached verdict also holds for the current model.

A matching key shows that the model has the graph from which the cached program was made. It does not show that the
model computes what that graph does: its code may take another branch at another size, or when it is not traced. So the
graph takes the program's place, and is verified against the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from torch.export import ExportedProgram

from etx.errors import EtxError, RunError, boundary
from etx.graph import programs
from etx.job.group import Function, MethodGroup
from etx.job.method import Calibration, Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.request import Floors
from etx.job.selection import Selection
from etx.runtime.child import Child, Player
from etx.spec.context import Context
from etx.spec.records import Runner
from etx.verification.floors import FLOAT_FLOOR_DB
from etx.verification.verify import ProgramToVerify, verify
from etx_builtins.generation.eager_methods import EagerMethods
from etx_builtins.source_transforms.float_stages import capture_in_float


def holds(manifest: Mapping[str, Any], plan: Plan, methods: Sequence[Method], progress: Callable[[str], None]) -> bool:
    """Tell whether the cached verdict holds. If it does not, the export runs in full and reaches its own verdict."""
    request = plan.request
    are_graphs = all(isinstance(method.model.module, ExportedProgram) for method in methods)
    if not request.verify or (are_graphs and not methods[0].group.source):
        return True
    context = Context(recipe=plan.context.recipe, options=plan.context.options)
    context.largest_outlier = manifest.get("largest_outlier") or context.largest_outlier
    recorder, selection = Recorder(False, True, progress), Selection(request, context)
    is_raised = request.min_sqnr is not None and request.min_sqnr > FLOAT_FLOOR_DB
    try:
        with boundary("The cached verdict could not be checked"):
            if plan.has_source_transform:
                methods = capture_in_float(methods, plan, recorder)
            if manifest["verification"]["data"] == "held-out" and not methods[0].group.source:
                methods = [
                    replace(item, calibration=Calibration("samples", held_out=selection.held_out(item)))
                    for item in methods
                ]
            graphs, floors = _Graphs(methods), Floors(min_sqnr=request.min_sqnr if is_raised else None)
            runner = Runner("graph", lambda _, name: graphs.start(name))
            verify(
                ProgramToVerify(b"", methods),
                runner,
                cast(Child, graphs),
                floors,
                replace(plan, context=context),
                recorder,
            )
    except EtxError:
        return False
    return True


class _Graphs:
    """A stand-in for a ``Child`` that runs the captured graphs in this process."""

    def __init__(self, methods: Sequence[Method]) -> None:
        self._methods = {method.name: method for method in methods}
        self._group: MethodGroup = methods[0].group

    def start(self, name: str) -> Function:
        return programs.eager(self._methods[name].program, self._methods[name].state)

    def load(self, runner: Runner, program: bytes, method: str, after: Sequence[str] = ()) -> Function:
        function = self.start(method)

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            with boundary("The graph failed", kind=RunError):
                return function(inputs)

        return run

    def load_all(self, *_: Any) -> Player:
        together = EagerMethods(self._group, {name: functools.partial(self.start, name) for name in self._methods})
        return lambda sequence: list(sequence.play(together))

    def figures(self) -> dict[str, Any]:
        return {}
