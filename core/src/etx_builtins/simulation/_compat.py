"""This module holds the private names of ExecuTorch that running single partitions relies on."""

from __future__ import annotations

from typing import Any


def write_program(file: Any) -> bytes:
    """Return the bytes of what ``read_program`` has returned."""
    from executorch.exir._serialize._program import serialize_pte_binary

    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))
