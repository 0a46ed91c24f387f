"""This module plans the program's memory and writes its bytes."""

from __future__ import annotations

import importlib
import io
from dataclasses import dataclass, replace

import torch
from executorch.exir import ExecutorchProgramManager

from etx._compat import executorch_compat, executorch_patches
from etx.errors import boundary
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.steps import explain
from etx.steps.lower import delegation, memory
from etx.steps.lower.lower import Lowered


@dataclass(frozen=True)
class Serialized:
    buffer: bytes
    operators: list[str]
    backends: list[str]
    lowered: Lowered
    manager: ExecutorchProgramManager


def serialize(lowered: Lowered, plan: Plan, recorder: Recorder) -> Serialized:
    """Plan the memory, write the bytes, and let the plugins edit them."""
    backend_config = plan.recipe.executorch_backend_config
    recorder.progress("Serializing")
    programs = {name: lowered.manager.exported_program(name) for name in lowered.manager.methods}
    with boundary(
        "The program could not be serialized", "Run with --debug for the traceback.", code="serialization-failed"
    ):
        if any(entry["op"].startswith("quantized_decomposed.") for entry in lowered.delegation["fallback"]):
            # Their out variants come with the kernels, which register only once the runtime is loaded.
            importlib.import_module("executorch.runtime")
            importlib.import_module("executorch.kernels.quantized")
        try:
            # With gradients, writing a layer's result to a buffer is an in-place change of a leaf.
            with torch.no_grad(), executorch_patches.without_comparing_symbols():
                manager = lowered.manager.to_executorch(memory.planned(backend_config, lowered.methods, programs))
        except RuntimeError as error:
            if not (missing := ", ".join(executorch_compat.missing_kernels(error))):
                raise
            cause = f"ExecuTorch has no kernel for {delegation.with_modules(missing, lowered.delegation['fallback'])}."
            raise explain.no_kernel(cause, delegation.lines(programs.values())) from error
        manager.write_to_file(written := io.BytesIO())  # The manager would keep its ``buffer``.
        buffer = written.getvalue()
        written.close()
        for plugin in plan.plugins.implementing("edit_program"):
            buffer = plugin.call("edit_program", buffer=buffer, plan=plan) or buffer
    if recorder.debug:
        with boundary("The ETRecord could not be written", code="serialization-failed"):
            record = io.BytesIO()
            manager.get_etrecord().save(record)
        recorder.files["etrecord.bin"] = record.getvalue()

    plans = manager.executorch_program.execution_plan
    operators = {f"{op.name}.{op.overload}" if op.overload else op.name for item in plans for op in item.operators}
    backends = {delegate.id for item in plans for delegate in item.delegates}
    return Serialized(buffer, sorted(operators), sorted(backends), lowered, manager)


def describe(program: Serialized, plan: Plan) -> Serialized:
    """Add the figures that the recipe's plugin takes from the program's bytes and its planned memory."""
    owner, context = plan.owner, plan.context
    plans = program.manager.executorch_program.execution_plan
    # The first entry of each list is reserved, and is no buffer.
    planned = {
        item.name: tuple(item.non_const_buffer_sizes[1:]) for item in plans if item.name in program.manager.methods
    }
    added = owner and owner.ask("describe_serialized", context, buffer=program.buffer, planned_bytes=planned)
    if not added:
        return program
    earlier = program.lowered.figures
    estimates = {**(earlier.get("estimates") or {}), **(added.get("estimates") or {})}
    return replace(program, lowered=replace(program.lowered, figures={**earlier, **added, "estimates": estimates}))
