"""This plugin adds two commands for backend vendors: ``etx new-plugin`` and ``etx conformance``."""

from __future__ import annotations

import click

import etx
from etx_plugin_devkit import commands
from etx_plugin_devkit.conformance.report import Report
from etx_plugin_devkit.conformance.run import check_conformance

__all__ = ["Report", "check_conformance"]

ETX_API = 1


@etx.hookimpl
def get_commands() -> list[click.Command]:
    return [commands.new_plugin, commands.conformance]
