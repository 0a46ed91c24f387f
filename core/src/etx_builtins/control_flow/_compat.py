"""The private names of ExecuTorch that lowering a body relies on."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram


def collect_named_data(manager: Any, program: ExportedProgram) -> None:
    """A manager gathers its partitions' weights when it is made, and ``program`` has got more partitions since."""
    from executorch.exir.program._program import collect_named_data_store_from_exported_program

    collect_named_data_store_from_exported_program(program, manager._named_data_store)
