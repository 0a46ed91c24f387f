"""This module holds the private names of ExecuTorch that converting in blocks relies on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram


def to_edge(programs: dict[str, ExportedProgram], partitioners: Sequence[Any], config: Any) -> tuple[Any, Any]:
    """Run the first step of ``to_edge_transform_and_lower``. Return its manager, and a verifier for all methods."""
    from executorch.exir.program._program import _gen_edge_manager_for_partitioners
    from executorch.exir.verification.verifier import EXIREdgeDialectVerifier

    manager = _gen_edge_manager_for_partitioners(dict.fromkeys(programs, partitioners), programs, config, None)
    return manager, EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)
