"""The object behind an ``etx.Draft``. It loads the model, and imports torch, only when a member needs that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from etx.job.plan import make_plan
from etx.job.recorder import Recorder
from etx.job.request import Request
from etx.pipeline.start import start
from etx.program.artifact import ExportResult
from etx.spec.context import Context
from etx_builtins.cache import keys, session, watch
from etx_builtins.cache.failures import saving_inputs

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx_builtins.drafts.captures import Captures
    from etx_builtins.drafts.study import Study


class LazyStudy:
    """The implementation of ``etx.Draft``, which documents the members.

    ``original`` is the study of which this one is a variant, or None.
    """

    def __init__(self, request: Request, progress: Callable[[str], None], original: Any) -> None:
        self._request, self._progress = request, progress
        self._shared: Captures | None = None if original is None else original.captures
        self._read_in_study: dict[str, str] = {}
        self.files_read: dict[str, str] = {}

    @functools.cached_property
    def captures(self) -> Captures:
        """Return the captures that this study's variants share."""
        from etx_builtins.drafts.captures import Captures

        return self._shared or Captures()

    @property
    def fingerprint(self) -> str:
        return keys.of_settings(self._request)

    def export(self) -> ExportResult:
        if "_study" in vars(self) and not self._shared and (begun := self._study.hand_over()):
            from etx.pipeline.run import run

            with self._watching(), saving_inputs():
                result = run(begun[0], self._progress, quantized=begun[1])
            self.files_read = dict(self._read_in_study)
            return result
        cache = session.CacheSession(self._request, self._progress, always_watch=True)
        result = start(self._request, Context(state={session.STATE: cache}), self._progress)
        self.files_read = cache.files_read()
        return result

    @property
    def program(self) -> ExportedProgram:
        return self._study.program

    @property
    def samples(self) -> list[list[Any]]:
        return [sample.tensors for sample in self._study.samples]

    @property
    def modules(self) -> dict[str, dict[str, int]]:
        return self._quantized.modules()

    @property
    def weight_bytes(self) -> int:
        return self._quantized.weight_bytes

    @property
    def changed_by(self) -> list[str]:
        return self._quantized.changed_by

    def accuracy(self, in_float: Collection[str], samples: int | None) -> dict[str, Any]:
        return self._quantized.accuracy(in_float, samples)

    def accuracy_of(self, result: ExportResult) -> dict[str, Any]:
        return self._study.accuracy_of(result)

    @functools.cached_property
    def _study(self) -> Study:
        with self._watching():
            plan = make_plan(self._request)
            from etx_builtins.drafts.sequences import SequenceStudy
            from etx_builtins.drafts.study import Study, capture
            from etx_builtins.generation.samples import has_sequences

            recorder = Recorder(plan.debug, self._request.verify and not self._shared, self._progress)
            methods = capture(plan, recorder, self._shared)
        return (SequenceStudy if has_sequences(methods[0]) else Study)(plan, methods, recorder)

    @functools.cached_property
    def _quantized(self) -> Study:
        study = self._study
        with self._watching():
            study.modules()
        return study

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Record the files that are read inside this context."""
        with watch.watching() as watched:
            yield
        self._read_in_study = watched.files() | self._read_in_study
