"""The ``--verbose`` flag shows each call of a plugin's hook."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import click

from etx.registry import discovery


def _listen(context: click.Context, _option: click.Parameter, is_wanted: bool) -> None:
    if not is_wanted or discovery.listeners:
        return
    root = context.find_root()
    # This needs its own stream, because standard error is diverted while the libraries work.
    terminal = root.with_resource(os.fdopen(os.dup(2), "w", buffering=1, errors="replace"))

    def show(plugin: str, hook: str, arguments: Mapping[str, Any]) -> None:
        shown = ", ".join(f"{key}={value}" for key, value in arguments.items() if isinstance(value, str | os.PathLike))
        print(f"hook: {plugin}: {hook}({shown})", file=terminal)

    discovery.listeners.append(show)
    root.call_on_close(discovery.listeners.clear)


flag = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_listen, help="Show each call of a plugin's hook."
)
