"""This module holds the private names of ExecuTorch that converting in blocks relies on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram

from etx._compat import torch_compat


def to_edge(program: ExportedProgram, partitioners: Sequence[Any], config: Any) -> ExportedProgram:
    """Run the first step of ``to_edge_transform_and_lower``. It adds the operators that stay whole to ``config``."""
    from executorch.exir.program._program import _gen_edge_manager_for_partitioners

    manager = _gen_edge_manager_for_partitioners({"forward": partitioners}, {"forward": program}, config, None)
    # ExecuTorch 1.5.1's passes leave data-dependent sizes pending in the shape environment that the blocks share.
    torch_compat.forget_pending_sizes(program.graph)
    return manager.exported_program()


def edge_verifier(config: Any) -> Any:
    from executorch.exir.verification.verifier import EXIREdgeDialectVerifier

    return EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)
