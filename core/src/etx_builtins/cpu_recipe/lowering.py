"""Take each stretch through the CPU recipe, and put the result in its place."""

from __future__ import annotations

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import torch_compat
from etx.errors import boundary
from etx.graph import programs
from etx.graph.constants import Constants
from etx.job.method import Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.pipeline import run as pipeline
from etx.steps.lower.lower import Lowered
from etx.steps.quantize import weights
from etx_builtins.control_flow import _compat, bodies
from etx_builtins.control_flow.outline import export_body
from etx_builtins.cpu_recipe import stretches
from etx_builtins.cpu_recipe.account import Account
from etx_builtins.cpu_recipe.raising import RaisedStretch
from etx_builtins.cpu_recipe.samples import StretchInputs, StretchSelection

_REMEDY = "Export without --cpu-recipe, or with another. --debug shows the traceback."


def lower_remainder(method: Method, manager: EdgeProgramManager, plan: Plan, recorder: Recorder) -> Method:
    program, account, second = manager.exported_program(method.name), Account.of(plan), _second_plan(plan, method)
    quiet = replace(recorder, debug=False, keeps_stages=False, progress=lambda step: None)
    account.total_weights += 0 if method.is_body else weights.count(method.program).total
    with (
        boundary(f"The CPU recipe {second.context.recipe} failed", _REMEDY, code="lowering-failed"),
        tempfile.TemporaryDirectory(prefix="etx-") as folder,
    ):
        stored = Constants(program)
        constants = stretches.constant_nodes(program, stored)
        raised = [RaisedStretch(*found, stored, constants) for found in stretches.find(program, constants)]
        outer = Selection(plan.request, plan.context)
        inputs = StretchInputs(method, program, [item.inputs for item in raised], outer, Path(folder))
        taken = []
        for number, item in enumerate(raised):
            recorder.advance(f"Lowering for {second.context.recipe}", number, len(raised))
            lowered, quantized = _lower(item, method, StretchSelection(inputs, number), second, quiet)
            if lowered.delegation["partitions"]:
                taken.append((item, lowered.manager.exported_program(method.name)))
                account.partitions += lowered.delegation["partitions"]
                account.widened_weights += item.widened_weights
                account.quantized_weights += quantized
                account.reports += [*lowered.methods[0].pass_reports, *lowered.delegate_reports]
        # The last goes first, so that the inputs of each are still in the graph.
        for item, part in reversed(taken):
            _put_back(program, item, part)
        if taken:
            Constants(program).sweep()
            programs.repair(program)
            _compat.collect_named_data(manager, program)
    plan.context.largest_outlier = min(plan.context.largest_outlier, second.context.largest_outlier)
    return method


def _second_plan(plan: Plan, method: Method) -> Plan:
    """A body has no samples to calibrate on, so it stays in float."""
    second = plan.cpu_plan
    assert second is not None
    if method.is_body and second.recipe.quantization_recipe:
        passes = [entry for entry in second.passes if entry.spec.stage != "quantized"]
        return replace(second, recipe=replace(second.recipe, quantization_recipe=None), passes=passes)
    return second


def _lower(
    item: RaisedStretch, parent: Method, samples: Selection, plan: Plan, recorder: Recorder
) -> tuple[Lowered, int]:
    """Return the lowered stretch, and how many of its weights were quantized."""
    method = bodies.as_method(parent, export_body(item.module, [node.meta["val"] for node in item.inputs]))
    method = pipeline.rewrite(method, plan, recorder, samples)
    method = pipeline.quantize(*pipeline.convert(method, plan, recorder, samples), plan, recorder, samples)
    quantized = weights.count(method.program).quantized
    return pipeline.lower([method], plan, recorder), quantized


def _put_back(program: ExportedProgram, item: RaisedStretch, part: ExportedProgram) -> None:
    graph, constants = program.graph, Constants(program)
    copies = dict(zip(programs.user_inputs(part), item.inputs, strict=True))
    copies |= {old: constants.add(old.name, value) for old, value in Constants(part).items() if old.users}
    with graph.inserting_before(item.end), torch_compat.fake_mode(graph), torch.no_grad():
        for node in (node for node in part.graph.nodes if node.op in ("get_attr", "call_function")):
            if node.op == "get_attr":
                copies[node] = _add_partition(program, getattr(part.graph_module, str(node.target)))
                continue
            copies[node] = new = graph.node_copy(node, copies.__getitem__)
            new.meta["val"] = _fake_value(program, new)
    for old, new in zip(item.outputs, programs.user_outputs(part), strict=True):
        old.replace_all_uses_with(copies[new], lambda user: user not in item.members)


def _add_partition(program: ExportedProgram, partition: torch.nn.Module) -> Node:
    """ExecuTorch finds a partition by the name of its node, which must therefore be that of its attribute."""
    taken = {node.name for node in program.graph.nodes}
    names = (f"lowered_module_for_cpu_{number}" for number in itertools.count())
    name = next(name for name in names if name not in taken)
    program.graph_module.add_module(name, partition)
    return program.graph.get_attr(name)


def _fake_value(program: ExportedProgram, node: Node) -> object:
    """The stretch was traced by itself, so its values are computed again with the sizes of the surrounding graph."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: programs.value_of(program, source))
    return node.target(*args, **kwargs)  # type: ignore[operator]
