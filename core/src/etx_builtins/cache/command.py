"""``etx cache``."""

from __future__ import annotations

import click

from etx.cli import output
from etx.errors import boundary
from etx.program.summary import size


@click.group()
def cache() -> None:
    """Show or empty the cache of exports. ETX_CACHE_DIR sets its place, and ETX_CACHE_SIZE its limit."""


def _contents() -> dict[str, int]:
    from etx_builtins.cache import store

    found = store.entries()
    return {"entries": len(found), "bytes": sum(status.st_size for status in found.values())}


@cache.command()
@output.json_flag
def info(as_json: bool) -> None:
    """Where the cache is, and how much it holds."""
    from etx_builtins.cache import store

    held, limit = _contents(), store.limit()
    if as_json:
        output.print_json({"path": str(store.folder()), **held, "limit_bytes": limit})
    else:
        used = f"{size(held['bytes'])} of {size(limit)}"
        output.print_rows([("folder", str(store.folder())), ("exports", str(held["entries"])), ("size", used)])


@cache.command()
@output.json_flag
def clear(as_json: bool) -> None:
    """Remove every cached export, and the saved inputs of those that failed."""
    from etx_builtins.cache import failures, store

    held = _contents()
    with boundary("The cache could not be emptied", f"Check the permissions of {store.folder()}.", code="cannot-write"):
        store.shrink(0)
        failed = failures.clear()
    if as_json:
        output.print_json(held | {"failed_inputs": failed})
    else:
        click.echo(f"Removed {size(held['bytes'])}; exports: {held['entries']}; inputs of failed exports: {failed}.")
