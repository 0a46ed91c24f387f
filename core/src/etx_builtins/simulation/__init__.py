"""This plugin is the interpreter behind ``etx.simulator``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import etx

ETX_API = 1


@etx.hookimpl
def interpret_methods(program: bytes, methods: Sequence[str], shares_state: bool, backends: Mapping[str, Any]) -> Any:
    from etx_builtins.simulation import interpreter

    return interpreter.load(program, methods, shares_state, backends)
