"""ExecuTorch's ENN partitioner, with the passes that belong before it. Importing it needs the native modules."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from executorch.backends.samsung.partition.enn_partitioner import EnnPartitioner
from executorch.exir.backend.utils import WhyNoPartition
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx_plugin_samsung import _compat
from etx_plugin_samsung.enn import hazards, preparation


class Partitioner(_compat.WithheldNodes, EnnPartitioner):
    """It leaves to the CPU what ENN would be given wrongly, with a warning."""

    _context: etx.Context | None = None

    @contextlib.contextmanager
    def reporting_to(self, context: etx.Context) -> Iterator[None]:
        self._context = context
        yield

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return preparation.prepare(exported_program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[Node], bool] | None]:
        return hazards.kept_whole(ep, super().ops_to_not_decompose(ep)[0])

    def partition(self, edge_program: ExportedProgram) -> Any:
        findings = hazards.find(edge_program)
        for finding in findings:
            if self._context:
                self._context.warn(finding.message, code="samsung/ignored-argument")
            if not finding.hazard.harmless:
                WhyNoPartition(logging.getLogger(__name__))(finding.node, finding.reason)
        self.withheld = {finding.node for finding in findings if not finding.hazard.harmless}
        try:
            return super().partition(edge_program)
        finally:
            self.withheld = ()
