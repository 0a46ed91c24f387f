"""Collect the data that a manifest keeps for ``etx verify``, ``etx diff`` and the self-test of a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from etx.job.method import Method
from etx.job.request import Request
from etx.verification import probes
from etx.verification.verify import Verification
from etx_builtins.checking import answers, fingerprint, input_ranges, made_up
from etx_builtins.generation import generates


class CheckData:
    """The manifest fields that later checks need.

    It is built from the captured methods, and keeps no reference to them.
    """

    def __init__(self, methods: Sequence[Method], request: Request) -> None:
        self._request, self._vocabularies = request, input_ranges.vocabularies(methods)
        self._ranges: made_up.Ranges | None = None
        self._answers: dict[str, Any] = {}
        self._fields: dict[str, Any] = {
            "model_weights": fingerprint.weights_checksum(methods),
            "model_tensors": fingerprint.tensor_checksums(methods),
        }

    def record_answers(self, job: Verification) -> None:
        """Record some of the program's outputs if it can run only during its export.

        The recipe's runner has a note in that case.
        """
        if not job.runner.note or self._request.runner or generates(job.methods[0]):
            return
        given = job.child, job.runner, job.buffer, {method.name: method.signature for method in job.methods}
        # A simulator may take a minute for each call. It then makes only the calls of a bundle's self-test.
        is_slow = job.runner.is_emulated and any(map(probes.is_slow, job.methods))
        self._answers = {
            "known_answers": None if is_slow else answers.record(*given),
            "answers_by_inputs": answers.record_in_ranges(*given, self._input_ranges(job.methods), is_slow),
        }

    def fields(self, methods: Sequence[Method], has_passed: bool) -> dict[str, Any]:
        """Return the manifest's fields for the lowered ``methods``."""
        return self._fields | (self._answers if has_passed else {}) | {"input_ranges": self._input_ranges(methods)}

    def _input_ranges(self, methods: Sequence[Method]) -> made_up.Ranges:
        if self._ranges is None:
            self._ranges = input_ranges.measure(methods, self._vocabularies, self._request)
        return self._ranges
