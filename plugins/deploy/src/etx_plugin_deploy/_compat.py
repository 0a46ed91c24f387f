"""This module holds the private Python names of ExecuTorch. The C++ ones are in ``cpp/compat.h``."""

from __future__ import annotations

from typing import Any


def execution_plans(program: bytes) -> list[Any]:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(program).program.execution_plan
