"""Plan memory and write the program's bytes."""

from __future__ import annotations

import importlib
import io
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager

from etx import _compat
from etx.errors import boundary
from etx.job.recorder import Recorder
from etx.registry.catalog import RecipeEntry
from etx.spec.context import Context
from etx.steps import explain
from etx.steps.lower import delegation, memory
from etx.steps.lower.lower import Lowered
from etx.steps.lower.sharing import share_segments


@dataclass(frozen=True)
class Serialized:
    buffer: bytes
    operators: list[str]
    backends: list[str]
    lowered: Lowered
    manager: ExecutorchProgramManager


def serialize(lowered: Lowered, backend_config: Any, recorder: Recorder) -> Serialized:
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
            with (
                torch.no_grad(),
                _compat.without_tracing_partitions(),
                _compat.without_comparing_symbols(),
                _compat.ordering_any_strides(),
            ):
                manager = lowered.manager.to_executorch(memory.planned(backend_config, lowered.methods, programs))
        except RuntimeError as error:
            if not (missing := ", ".join(_compat.missing_kernels(error))):
                raise
            cause = f"ExecuTorch has no kernel for {delegation.with_modules(missing, lowered.delegation['fallback'])}."
            raise explain.no_kernel(cause, delegation.lines(programs.values())) from error
        manager.write_to_file(written := io.BytesIO())  # The manager would keep its ``buffer``.
        buffer = share_segments(written.getvalue())
    if recorder.debug:
        with boundary("The ETRecord could not be written", code="serialization-failed"):
            record = io.BytesIO()
            manager.get_etrecord().save(record)
        recorder.files["etrecord.bin"] = record.getvalue()

    plans = manager.executorch_program.execution_plan
    operators = {f"{op.name}.{op.overload}" if op.overload else op.name for plan in plans for op in plan.operators}
    backends = {delegate.id for plan in plans for delegate in plan.delegates}
    return Serialized(buffer, sorted(operators), sorted(backends), lowered, manager)


def describe(program: Serialized, owner: RecipeEntry | None, context: Context) -> Serialized:
    """The program with the figures that the recipe's plugin takes from its bytes and its planned memory."""
    plans = program.manager.executorch_program.execution_plan
    # The first entry of each list is reserved, and is no buffer.
    planned = {
        plan.name: tuple(plan.non_const_buffer_sizes[1:]) for plan in plans if plan.name in program.manager.methods
    }
    added = owner and owner.ask("describe_serialized", context, buffer=program.buffer, planned_bytes=planned)
    if not added:
        return program
    earlier = program.lowered.figures
    estimates = {**(earlier.get("estimates") or {}), **(added.get("estimates") or {})}
    return replace(program, lowered=replace(program.lowered, figures={**earlier, **added, "estimates": estimates}))
