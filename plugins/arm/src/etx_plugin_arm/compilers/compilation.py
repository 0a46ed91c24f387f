"""What each partition was compiled from, kept for the length of one export."""

from __future__ import annotations

from dataclasses import dataclass

import etx
from etx_plugin_arm.compilers.vela import Compiled


@dataclass(frozen=True)
class Compilation:
    """``sha256`` is that of the delegate's payload, by which it is found again in the saved program."""

    sha256: str
    tosa: bytes
    vela: Compiled | None


def compilations(context: etx.Context) -> list[Compilation]:
    return context.state.setdefault("arm", [])
