"""Run a pipeline step on the bodies of a method's branches and loops, treating each body as a method."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from etx._compat import torch_compat
from etx.data.samples import Sample
from etx.errors import UsageError, boundary
from etx.graph import control_flow, programs
from etx.graph.control_flow import ControlFlow, Site
from etx.job.group import set_state
from etx.job.method import Calibration, Method, StageGraph
from etx.job.selection import Selection
from etx.program.signature import Axis, Signature, TensorSpec, dtype_name, packed
from etx.spec.records import Model
from etx_builtins.control_flow import branch_inputs

# For each call of the method, about this many calls of a body are kept as its samples.
_CALLS_PER_SAMPLE = 16

Step = Callable[[Method, Selection], Method]


def as_method(parent: Method, body: ExportedProgram) -> Method:
    """Return the body as a method. The method has a copy of the graph, which steps may edit."""
    values = [node.meta["val"] for node in programs.user_inputs(body)]
    inputs = tuple(
        TensorSpec(f"operand_{index}", dtype_name(value.dtype), tuple(map(_axis, value.shape)))
        for index, value in enumerate(values)
    )
    return Method(
        name=parent.name,
        model=Model(parent.model.module),
        signature=Signature(inputs, (), (), {}),
        program=programs.copied(body),
        example=[torch.zeros(list(map(torch_compat.typical_size, x.shape)), dtype=x.dtype) for x in values],
        reference=functools.partial(programs.eager, body),
        is_body=True,
    )


def _axis(size: int | torch.SymInt) -> int | Axis:
    low, high = torch_compat.size_range(size)
    return low if low == high or high is None else Axis(str(size), max(low, 1), high)


def through(step: Step, method: Method, selection: Selection) -> Method:
    """Run ``step`` on each body that the method's graph calls, and return the updated method."""
    for node, flow in control_flow.find_flows(method.program):
        for number in range(0 if flow.site.is_exact else len(flow.bodies)):
            own = BodySelection(selection, method, flow.site, number)
            body = as_method(method, flow.bodies[number])
            body = step(replace(body, example=own.example(body) or body.example), own)
            stages = []
            for stage in (*body.stages, StageGraph("", body.program)):
                bodies = (*flow.bodies[:number], stage.program, *flow.bodies[number + 1 :])
                flow = ControlFlow(flow.site, bodies, (flow, *body.control_flow))
                node.update_arg(0, flow.key)
                method.program.graph_module.recompile()
                stages += [replace(stage, program=programs.copied(method.program))] if stage.step else []
            method = replace(
                method,
                control_flow=(*method.control_flow, flow),
                stages=(*method.stages, *stages),
                pass_reports=(*method.pass_reports, *body.pass_reports),
                has_layers=method.has_layers or body.has_layers,
                calibration=method.calibration or (body.calibration and own.calibration(body.calibration)),
                unknown_ranges=(*method.unknown_ranges, *body.unknown_ranges),
            )
    return method


class BodySelection(Selection):
    """The samples of a body: the operands that it receives while the captured graph runs on the method's samples."""

    def __init__(self, outer: Selection, parent: Method, site: Site, number: int) -> None:
        super().__init__(outer.request, outer.context)
        # The method that the program exposes, and the selection of its samples.
        self.whole: Method = outer.whole if isinstance(outer, BodySelection) else parent
        self.of_whole: Selection = outer.of_whole if isinstance(outer, BodySelection) else outer
        self.side = site, number
        self._count, self._held_out = 0, list[Sample]()

    def for_calibration(self, method: Method, held_out: list[Sample]) -> tuple[str, Iterable[Sample]]:
        self._held_out = []
        name, samples = self.of_whole.for_calibration(self.whole, self._held_out)
        return name, self.of(samples)

    def for_passes(self, method: Method) -> Iterator[Sample]:
        return self.of(self.of_whole.for_passes(self.whole))

    def verifies_on_what_passes_see(self, method: Method) -> bool:
        return self.of_whole.verifies_on_what_passes_see(self.whole)

    def calibration(self, own: Calibration) -> Calibration:
        """Restate the body's calibration as the whole method's."""
        return Calibration(own.source, self._count, (), self._held_out, own.probes)

    def example(self, body: Method) -> list[torch.Tensor] | None:
        """Return the body's first operands when the whole method runs on its example, or None if it is not reached.

        They may be those of the other side of a branch. If the body fails on them, other inputs are sought.
        """
        given = Sample("the example", self.whole.example)
        first = next(self.of([given], either_side=True), None)
        if first and self.side[0].place and not _can_take(body, first):
            first = next(self.of(branch_inputs.samples_reaching(self.whole, given, self.side)), first)
        return list(first.tensors) if first else None

    def of(self, samples: Iterable[Sample], either_side: bool = False) -> Iterator[Sample]:
        """Run the whole method on ``samples``, and yield the operands that the body receives.

        With ``either_side``, the operands of the other side of the branch count too.
        """
        whole = self.whole
        assert whole.captured is not None
        run, calls = programs.eager(whole.captured), list[Sequence[torch.Tensor]]()

        def listen(site: Site, number: int, inputs: Sequence[torch.Tensor]) -> None:
            if site is self.side[0] and (either_side or number == self.side[1]):
                calls.append(inputs)

        for self._count, sample in enumerate(samples, 1):
            remedy = "Remove or correct that sample."
            with boundary(f"The float model itself fails on {sample.label}", remedy, UsageError, code="bad-samples"):
                with control_flow.listening(listen), torch.no_grad():
                    set_state(run.module, sample.state)  # type: ignore[attr-defined]
                    run(sample.tensors)
            chosen = [Sample(sample.label, list(map(packed, inputs))) for inputs in _pick_calls(calls)]
            calls.clear()
            yield from chosen


def _can_take(body: Method, sample: Sample) -> bool:
    try:
        with torch.no_grad():
            body.reference()([x.clone() for x in sample.tensors])
    except (RuntimeError, IndexError, AssertionError):
        return False
    return True


def _pick_calls(calls: Sequence[Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
    """Return evenly spaced calls, and the calls in which an input has its lowest or highest value."""
    chosen = set(range(len(calls) - 1, -1, -(len(calls) // _CALLS_PER_SAMPLE + 1)))
    for column in zip(*calls, strict=True) if len(chosen) < len(calls) else ():
        if column[0].is_floating_point() and column[0] is not column[-1] and all(x.numel() for x in column):
            chosen.add(int(torch.stack([x.min() for x in column]).argmin()))
            chosen.add(int(torch.stack([x.max() for x in column]).argmax()))
    return [calls[index] for index in sorted(chosen)]
