"""This module holds the private names of ExecuTorch that lowering a body relies on."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram


def collect_named_data(manager: Any, program: ExportedProgram) -> None:
    """Give the manager the weights of the partitions that ``program`` has gained since the manager was made."""
    from executorch.exir.program._program import collect_named_data_store_from_exported_program

    collect_named_data_store_from_exported_program(program, manager._named_data_store)
