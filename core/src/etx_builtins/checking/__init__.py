"""What is done with a saved program: ``etx verify``, ``diff``, ``run``, ``bench`` and ``inspect``, and its self-test.

During an export it adds to the manifest what those will need once the model is gone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import etx

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager

    from etx.job.method import Method
    from etx.job.plan import Plan

ETX_API = 1

_STATE, _PORTABLE = "checking", "checking/portable"


@etx.hookimpl
def get_commands() -> list[click.Command]:
    from etx_builtins.checking.commands import bench, diff, doctor, inspect, run, verify

    return [verify.verify, diff.diff, run.run, bench.bench, inspect.inspect, doctor.doctor]


@etx.hookimpl
def get_known_answers(
    buffer: bytes, manifest: Mapping[str, Any] | None, inputs: Path | None, runner: etx.Runner | None
) -> list[etx.Call]:
    from etx_builtins.checking import answers

    return answers.known_answers(buffer, manifest, inputs, runner)


@etx.hookimpl
def wrap_build(methods: list[Method], plan: Plan, proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    from etx_builtins.checking.check_data import CheckData

    plan.context.state[_STATE] = CheckData(methods, plan.request)
    return proceed()


@etx.hookimpl(trylast=True)
def finish_lowering(method: Method, manager: EdgeProgramManager, plan: Plan) -> None:
    from etx_builtins.checking import slow_operators

    if plan.recipe.lowering_recipe and plan.recipe.lowering_recipe.partitioners:
        left = plan.context.state.setdefault(_PORTABLE, {}).setdefault(method.name, {})
        slow_operators.record(manager.exported_program(method.name), left)


@etx.hookimpl(trylast=True)
def create_verifier() -> etx.Verifier:
    return etx.Verifier(_record)


def _record(verification: Any) -> None:
    from etx_builtins.checking import slow_operators

    state = verification.context.state
    if data := state.get(_STATE):  # There is none if a saved program is being verified again.
        data.record_answers(verification)
        slow_operators.note_slow_ones(verification, state.get(_PORTABLE, {}))


@etx.hookimpl
def describe_export(methods: Sequence[Method], verification: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    return plan.context.state[_STATE].fields(methods, has_passed=verification["status"] == "passed")
