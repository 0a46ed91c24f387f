"""ExecuTorch's ENN partitioner, with the passes that belong before it. Importing it needs the native modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from executorch.backends.samsung.partition.enn_partitioner import EnnPartitioner
from torch.export import ExportedProgram

import etx
from etx_plugin_samsung.enn import hazards, preparation


class Partitioner(EnnPartitioner):
    """It refuses a graph that ENN would compute wrongly, and warns of one that it might."""

    _context: etx.Context | None = None

    @contextlib.contextmanager
    def reporting_to(self, context: etx.Context) -> Iterator[None]:
        self._context = context
        yield

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return preparation.prepare(exported_program)

    def partition(self, edge_program: ExportedProgram) -> Any:
        for finding in hazards.find(edge_program):
            if finding.effect in ("wrong", "fails"):
                raise etx.ExportError(finding.message, finding.hazard.remedy, code="samsung/ignored-argument")
            if finding.effect == "inexact" and self._context:
                self._context.warn(f"{finding.message} {finding.hazard.remedy}", code="samsung/ignored-argument")
        return super().partition(edge_program)
