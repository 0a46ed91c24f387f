"""The commands that list what is installed: ``etx recipes``, ``passes``, ``runners`` and ``plugins``."""

from __future__ import annotations

import click

import etx

ETX_API = 1


@etx.hookimpl
def get_commands() -> list[click.Command]:
    from etx_builtins.listings import commands

    return [commands.recipes, commands.passes, commands.runners, commands.plugins]
