"""Compare recipes, explain lost accuracy, tune to a budget, and export a fleet."""

from __future__ import annotations

import click

import etx
from etx_plugin_workbench.batch.command import batch
from etx_plugin_workbench.compare import compare
from etx_plugin_workbench.explain import explain
from etx_plugin_workbench.tune import tune

ETX_API = 1


@etx.hookimpl
def get_commands() -> list[click.Command]:
    return [compare, explain, tune, batch]
