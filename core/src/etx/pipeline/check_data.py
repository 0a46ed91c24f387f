"""What a manifest keeps for ``etx verify``, ``etx diff`` and the self-test of a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from etx.job.method import Method
from etx.job.request import Request
from etx.pipeline import fingerprint, input_ranges
from etx.runtime.child import Child
from etx.runtime.saved import answers, made_up
from etx.spec.records import Runner
from etx.steps.lower.serialize import Serialized


class CheckData:
    """It is made from the methods as they were captured, and holds on to none of them."""

    def __init__(self, methods: Sequence[Method], request: Request) -> None:
        self._request, self._vocabularies = request, input_ranges.vocabularies(methods)
        self._ranges: made_up.Ranges | None = None
        self._fields: dict[str, Any] = {
            "model_weights": fingerprint.of_weights(methods),
            "model_tensors": fingerprint.of_tensors(methods),
        }

    def record_answers(self, child: Child, runner: Runner, program: Serialized) -> None:
        """For a program that only its export can run."""
        signatures = {method.name: method.signature for method in program.lowered.methods}
        self._fields["known_answers"] = answers.record(child, runner, program.buffer, signatures)
        self._fields["answers_by_inputs"] = answers.record_in_ranges(
            child, runner, program.buffer, signatures, self._measured(program)
        )

    def fields(self, program: Serialized) -> dict[str, Any]:
        return self._fields | {"input_ranges": self._measured(program)}

    def _measured(self, program: Serialized) -> made_up.Ranges:
        if self._ranges is None:
            self._ranges = input_ranges.measure(program.lowered.methods, self._vocabularies, self._request)
        return self._ranges
