"""``etx.Draft``: an export that a tool can look into before it is lowered."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from etx.cache import keys
from etx.cache.failures import saving_inputs
from etx.cache.session import CacheSession
from etx.job import export_arguments
from etx.job.plan import check, make_plan
from etx.program.artifact import ExportResult

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.study.study import Study


class Draft:
    """An export, given as the arguments of ``etx export`` without ``-o``.

    Making one checks the arguments, and imports no torch. The model is loaded when something first needs it. With
    ``hold_out`` the samples are split: ``samples`` and ``accuracy`` see one part, and ``export`` verifies on the other.
    """

    def __init__(self, arguments: Sequence[str], *, hold_out: bool = False) -> None:
        request, self._uses_cache = export_arguments.parse(arguments)
        self._request = dataclasses.replace(request, hold_out=hold_out)
        check(self._request)
        #: After ``export``, the checksums of the files that it read besides the samples, a ``.pt2`` and pip's.
        self.files_read: dict[str, str] = {}

    @property
    def fingerprint(self) -> str:
        """It changes with the recipe, the flags and the installed tools, but not with the model or the samples."""
        return keys.of_settings(self._request)

    def export(self) -> ExportResult:
        """The whole export, through the cache. Its warnings are in the manifest."""
        with CacheSession(self._request, self._uses_cache, lambda step: None, always_watch=True) as cache:
            if (result := cache.before_loading()) is None:
                plan = make_plan(self._request)
                from etx.pipeline.run import run

                with saving_inputs():
                    result = run(plan, cached=cache.after_capture)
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
        """The modules with quantized operators of their own, each with its ``weights`` and ``products`` a call."""
        return self._study.modules()

    def accuracy(self, in_float: Collection[str] = (), samples: int | None = None) -> dict[str, float | None]:
        """The worst ``sqnr_db`` and ``top1_agreement`` of the quantized graph in PyTorch, on the first samples.

        ``in_float`` are keys of ``modules`` to leave unquantized; a module does not stand for those inside it.
        Passes of the ``quantized`` stage have not run. A model that generates also has ``kl_divergence``, and with
        ``samples``, only the first calls of each are made.
        """
        return self._study.accuracy(in_float, samples)

    def accuracy_of(self, result: ExportResult) -> dict[str, float | None]:
        """The same figures for a lowered program of this model, on its runner."""
        return self._study.accuracy_of(result)

    @functools.cached_property
    def _study(self) -> Study:
        plan = make_plan(self._request)
        from etx.study.sequences import SequenceStudy
        from etx.study.study import Study, captured

        plan, methods = captured(plan)
        return (SequenceStudy if methods[0].group.has_sequences else Study)(plan, methods)
