"""``etx.Draft``: an export that a tool can look into before it is lowered."""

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
    """An export, given as the arguments of ``etx export`` without ``-o``.

    Making one checks the arguments, and imports no torch. The model is loaded when something first needs it. With
    ``hold_out`` the samples are split: ``samples`` and ``accuracy`` see one part, and ``export`` verifies on the other.
    ``progress`` is told the name of each step.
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
        #: After ``export``, the checksums of the files that it read besides the samples, a ``.pt2`` and pip's.
        self.files_read: dict[str, str] = {}

    def variant(self, arguments: Sequence[str], *, progress: Callable[[str], None] = lambda step: None) -> Draft:
        """A draft with other arguments. Variants that differ only in recipe, options and passes share one capture."""
        other = Draft.__new__(Draft)
        other._begin(arguments, self._hold_out, progress, self._study)
        return other

    @property
    def fingerprint(self) -> str:
        """It changes with the recipe, the flags and the installed tools, but not with the model or the samples."""
        return self._study.fingerprint

    def export(self) -> ExportResult:
        """The whole export. Its warnings are in the manifest.

        It goes on from the graph that ``accuracy`` has quantized. Otherwise, and in a variant, it uses the cache.
        """
        result = self._study.export()
        self.files_read = self._study.files_read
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
        return self._study.samples

    @property
    def modules(self) -> dict[str, dict[str, int]]:
        """The modules with quantized operators of their own: ``weights``, their ``bytes``, and ``products`` a call."""
        return self._study.modules

    @property
    def weight_bytes(self) -> int:
        """About the least that the program's weights need, unless the backend compresses them."""
        return self._study.weight_bytes

    @property
    def changed_by(self) -> list[str]:
        """The passes before lowering that changed the graph."""
        return self._study.changed_by

    def accuracy(self, in_float: Collection[str] = (), samples: int | None = None) -> dict[str, Any]:
        """The worst ``sqnr_db`` and ``top1_agreement`` of the quantized graph in PyTorch, on the first samples.

        ``in_float`` are keys of ``modules`` to leave unquantized; a module does not stand for those inside it.
        ``samples`` limits their number. docs/plugins.md lists the further figures of some kinds of model.
        """
        return self._study.accuracy(in_float, samples)

    def accuracy_of(self, result: ExportResult) -> dict[str, Any]:
        """The same figures for a lowered program of this model, on its runner."""
        return self._study.accuracy_of(result)
