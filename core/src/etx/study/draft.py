"""``etx.Draft``: an export that a tool can look into before it is lowered."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from etx.cache import keys, watch
from etx.cache.failures import saving_inputs
from etx.cache.session import CacheSession
from etx.job import export_arguments
from etx.job.plan import check, make_plan
from etx.job.recorder import Recorder
from etx.program.artifact import ExportResult

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.study.captures import Captures
    from etx.study.study import Study


class Draft:
    """An export, given as the arguments of ``etx export`` without ``-o``.

    Making one checks the arguments, and imports no torch. The model is loaded when something first needs it. With
    ``hold_out`` the samples are split: ``samples`` and ``accuracy`` see one part, and ``export`` verifies on the other.
    ``progress`` is told the name of each step.
    """

    def __init__(
        self, arguments: Sequence[str], *, hold_out: bool = False, progress: Callable[[str], None] = lambda step: None
    ) -> None:
        request, self._uses_cache = export_arguments.parse(arguments)
        self._request, self._progress = dataclasses.replace(request, hold_out=hold_out), progress
        check(self._request)
        self._shared: Captures | None = None
        self._is_variant, self._read_in_study = False, dict[str, str]()
        #: After ``export``, the checksums of the files that it read besides the samples, a ``.pt2`` and pip's.
        self.files_read: dict[str, str] = {}

    def variant(self, arguments: Sequence[str], *, progress: Callable[[str], None] = lambda step: None) -> Draft:
        """A draft with other arguments. Variants that differ only in recipe, options and passes share one capture."""
        from etx.study.captures import Captures

        other = Draft(arguments, hold_out=self._request.hold_out, progress=progress)
        other._shared = self._shared = self._shared or Captures()
        other._is_variant = True
        return other

    @property
    def fingerprint(self) -> str:
        """It changes with the recipe, the flags and the installed tools, but not with the model or the samples."""
        return keys.of_settings(self._request)

    def export(self) -> ExportResult:
        """The whole export. Its warnings are in the manifest.

        It goes on from the graph that ``accuracy`` has quantized. Otherwise, and in a variant, it uses the cache.
        """
        if "_study" in vars(self) and not self._is_variant and (begun := self._study.hand_over()):
            from etx.pipeline.run import run

            with self._watching(), saving_inputs():
                resumed = run(begun[0], self._progress, prepared=begun[1])
            self.files_read = dict(self._read_in_study)
            return resumed
        with CacheSession(self._request, self._uses_cache, self._progress, always_watch=True) as cache:
            if (result := cache.before_loading()) is None:
                plan = make_plan(self._request)
                from etx.pipeline.run import run

                with saving_inputs():
                    result = run(plan, self._progress, cached=cache.after_capture)
            cache.keep(result)
            self.files_read = cache.files_read()
        return result

    @property
    def program(self) -> ExportedProgram:
        """The model as it was captured, before any pass. It takes and returns flat tuples of tensors.

        Of several methods, it is the one that gives the logits, or else the first.
        """
        return self._study.program

    @property
    def samples(self) -> list[list[Any]]:
        """Up to 32 of the samples that verification would use, each as the flat inputs of ``program``."""
        return [sample.tensors for sample in self._study.samples]

    @property
    def modules(self) -> dict[str, dict[str, int]]:
        """The modules with quantized operators of their own: ``weights``, their ``bytes``, and ``products`` a call."""
        return self._quantized.modules()

    @property
    def weight_bytes(self) -> int:
        """About the least that the program's weights need, unless the backend compresses them."""
        return self._quantized.weight_bytes

    @property
    def changed_by(self) -> list[str]:
        """The passes before lowering that changed the graph."""
        return self._quantized.changed_by

    def accuracy(self, in_float: Collection[str] = (), samples: int | None = None) -> dict[str, Any]:
        """The worst ``sqnr_db`` and ``top1_agreement`` of the quantized graph in PyTorch, on the first samples.

        ``in_float`` are keys of ``modules`` to leave unquantized; a module does not stand for those inside it.
        A model that generates also has ``kl_divergence``, and with ``samples``, only the first calls of each are made.
        Any other has the ``metrics`` that were asked for, unless ``samples`` is given.
        """
        return self._quantized.accuracy(in_float, samples)

    def accuracy_of(self, result: ExportResult) -> dict[str, Any]:
        """The same figures for a lowered program of this model, on its runner."""
        return self._study.accuracy_of(result)

    @functools.cached_property
    def _study(self) -> Study:
        with self._watching():
            plan = make_plan(self._request)
            from etx.study.sequences import SequenceStudy
            from etx.study.study import Study, captured

            recorder = Recorder(plan.debug, self._request.verify and not self._is_variant, self._progress)
            methods = captured(plan, recorder, self._shared if self._is_variant else None)
        return (SequenceStudy if methods[0].group.has_sequences else Study)(plan, methods, recorder)

    @functools.cached_property
    def _quantized(self) -> Study:
        study = self._study
        with self._watching():
            study.modules()
        return study

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with watch.watching() as watched:
            yield
        self._read_in_study = watched.files() | self._read_in_study
