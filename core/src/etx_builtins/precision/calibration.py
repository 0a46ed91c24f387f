"""Calibrate a graph, without fixing the range of any tensor that would exceed that range in real use."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import GraphModule

from etx.graph import programs
from etx.job.method import DYNAMIC, Calibration, Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.steps.quantize.calibrate import CalibrationSamples, calibrate, range_observers
from etx.steps.quantize.pt2e import keeping_state, prepare
from etx_builtins.generation import generates
from etx_builtins.precision import unknown_ranges, widening
from etx_builtins.precision.clamps import observed_after_clamps
from etx_builtins.precision.gaps import CalibrationGap, find_gaps


def calibrate_known_ranges(
    method: Method, plan: Plan, selection: Selection, recorder: Recorder
) -> tuple[Method, GraphModule]:
    """Prepare and calibrate the graph, and repeat that whenever more of its ranges turn out to be unknown."""
    widening.widen_by_name(method, [name for name, how in method.precise.items() if how == widening.WIDE], plan)
    precise, unknown = {name: how for name, how in method.precise.items() if how != widening.WIDE}, dict[str, str]()
    gaps: list[CalibrationGap] | None = None
    while True:
        module = prepare(method, plan, CalibrationSamples(method, selection).first, precise)
        if widening.widen_by_name(method, plan.context.state.pop(widening.WANTED, ()), plan):
            continue
        if gaps is None:
            gaps = find_gaps(method, selection) if range_observers(module) else []
        found = unknown_ranges.find_by_structure(module, gaps)
        if not found.keys() - precise.keys():
            with keeping_state(module, method), observed_after_clamps(module):
                calibration = _calibrate(module, method, selection, recorder)
                # If all the made-up samples of a gap are realistic, more bits can hold both those and the real ones.
                known = [gap for gap in gaps if widening.is_offered(plan) and gap.is_realistic]
                if widening.widen_by_name(method, unknown_ranges.find_by_trial(module, known), plan):
                    continue
                unknown_ranges.observe(module, known)
                found = unknown_ranges.find_by_trial(module, gaps)
        if not (new := found.keys() - precise.keys()):
            break
        unknown |= {name: found[name] for name in new}
        precise |= dict.fromkeys(new, DYNAMIC)
    reasons = unknown_ranges.report(module, unknown, plan.context)
    calibration = calibration and replace(calibration, probes=[probe for gap in gaps for probe in gap.probes])
    return replace(method, calibration=calibration, unknown_ranges=reasons), module


def _calibrate(module: GraphModule, method: Method, selection: Selection, recorder: Recorder) -> Calibration | None:
    restore_assertions = programs.mute_assertions(module) if generates(method) else lambda: None
    calibration = calibrate(module, method, CalibrationSamples(method, selection), recorder)
    restore_assertions()
    return calibration
