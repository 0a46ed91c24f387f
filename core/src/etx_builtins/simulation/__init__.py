"""This plugin is the interpreter behind ``etx.simulator``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import etx

if TYPE_CHECKING:
    pass

ETX_API = 1


@etx.hookimpl
def interpret_method(program: bytes, method: str, backends: Mapping[str, Callable[[bytes], Any]]) -> Any:
    from etx_builtins.simulation.interpreter import Plan

    return Plan(program, method, backends)
