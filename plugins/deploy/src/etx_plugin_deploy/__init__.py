"""This plugin runs programs as Arm code or on a board, through one C++ program, and adds ``etx bundle``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import etx
from etx_plugin_deploy.runners import board, emulator, native

__all__: list[str] = []

ETX_API = 1


def _kind(name: str) -> Any:
    return {"native": native, "ssh": board}.get(name, emulator)


@etx.hookimpl
def get_supported_runners() -> list[etx.RunnerSpec]:
    return [native.SPEC, *emulator.SPECS, board.SPEC]


@etx.hookimpl
def check_runner(name: str, options: etx.Options) -> list[etx.Check]:
    return _kind(name).checks(options)


@etx.hookimpl
def create_named_runner(name: str, options: etx.Options, progress: Callable[[str], None]) -> etx.Runner:
    return _kind(name).create(name, options, progress)


@etx.hookimpl
def get_commands() -> list[Any]:
    from etx_plugin_deploy.bundle.command import bundle

    return [bundle]
