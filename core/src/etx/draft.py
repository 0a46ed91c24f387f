"""``etx.Draft`` is an export that a tool can inspect before it is lowered."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from etx.job import export_arguments
from etx.job.plan import active_plugins, check
from etx.program.artifact import ExportResult

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Draft:
    """A draft is an export that runs on demand. It takes the arguments of ``etx export`` without ``-o``.

    Creating a draft checks the arguments, and does not import torch. The model is loaded when it is first needed. With
    ``hold_out``, the samples are split: ``samples`` and ``accuracy`` use one part, and ``export`` verifies on the
    other. ``progress`` is called with the name of each step.
    """

    def __init__(
        self, arguments: Sequence[str], *, hold_out: bool = False, progress: Callable[[str], None] = lambda step: None
    ) -> None:
        self._begin(arguments, hold_out, progress, None)

    def _begin(self, arguments: Sequence[str], hold_out: bool, progress: Callable[[str], None], original: Any) -> None:
        request = dataclasses.replace(export_arguments.parse(arguments), hold_out=hold_out)
        check(request)
        given = {"request": request, "progress": progress, "original": original}
        self._study: Any = active_plugins(request).wrap("create_study", lambda: None, **given)
        self._hold_out = hold_out

    def variant(self, arguments: Sequence[str], *, progress: Callable[[str], None] = lambda step: None) -> Draft:
        """Return a draft with other arguments. If only recipe, options and passes differ, the two share a capture."""
        other = Draft.__new__(Draft)
        other._begin(arguments, self._hold_out, progress, self._study)
        return other

    @property
    def fingerprint(self) -> str:
        """A string that changes with the recipe, the flags and the installed tools, but not the model or samples."""
        return self._study.fingerprint

    def export(self) -> ExportResult:
        """Run the whole export and return its result. The warnings are in the result's manifest.

        If ``accuracy`` has quantized a graph, the export continues from it. Otherwise, and always in a variant, the
        export uses the cache.
        """
        return self._study.export()

    @property
    def files_read(self) -> dict[str, str]:
        """The checksums of the files that ``export`` has read, but for the samples, a ``.pt2`` and pip's files."""
        return self._study.files_read

    @property
    def program(self) -> ExportedProgram:
        """The captured model, before any pass. It takes and returns flat tuples of tensors.

        If the model has several methods, this is the method that returns the logits, or else the first.
        """
        return self._study.program

    @property
    def samples(self) -> list[list[Any]]:
        """Up to 32 of the samples that verification would use, each as the flat inputs of ``program``."""
        return self._study.samples

    @property
    def modules(self) -> dict[str, dict[str, int]]:
        """The modules that have quantized operators of their own, by name.

        Each entry has the number of ``weights``, their size in ``bytes``, and the ``products`` that one call computes.
        """
        return self._study.modules

    @property
    def weight_bytes(self) -> int:
        """An estimate of the fewest bytes that the program's weights need, unless the backend compresses them."""
        return self._study.weight_bytes

    @property
    def changed_by(self) -> list[str]:
        """The names of the passes that changed the graph before lowering."""
        return self._study.changed_by

    def accuracy(self, in_float: Collection[str] = (), samples: int | None = None) -> dict[str, Any]:
        """Run the quantized graph in PyTorch, and return its worst ``sqnr_db`` and ``top1_agreement``.

        ``in_float`` lists keys of ``modules`` to leave unquantized. A key does not include the module's submodules. If
        ``samples`` is given, only that many are used. docs/plugins.md lists the extra figures of some kinds of model.
        """
        return self._study.accuracy(in_float, samples)

    def accuracy_of(self, result: ExportResult) -> dict[str, Any]:
        """Return the figures of ``accuracy`` for a lowered program of this model, measured on its runner."""
        return self._study.accuracy_of(result)
