"""This is the ``etx`` command. Results go to stdout, and progress, warnings and errors go to stderr."""

from __future__ import annotations

import contextlib
import gc
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, TextIO

import click

from etx.cli import export, output, verbose
from etx.errors import EtxError, UsageError, boundary, suggest
from etx.registry import discovery, versions


class _Commands(click.Group):
    """This group finds a command in the core, the built-ins or other plugins, in that order, loading them on demand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        plugins = [*discovery.built_in_plugins(), *discovery.all_plugins()]
        added = [name for plugin in plugins for name in plugin.commands]
        return list(dict.fromkeys([*self.commands, *added]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        for plugin in discovery.built_in_plugins():
            if cmd_name in plugin.commands:
                self.add_command(verbose.flag(plugin.commands[cmd_name]))
                return self.commands[cmd_name]
        owners = [plugin for plugin in discovery.all_plugins() if cmd_name in plugin.commands]
        if not owners:
            raise UsageError(
                f"There is no command {cmd_name}.", suggest(cmd_name, self.list_commands(ctx)), code="unknown-command"
            )
        if len(owners) == 1:
            return owners[0].commands[cmd_name]
        clash = f"{' and '.join(plugin.distribution for plugin in owners)} each add the command {cmd_name}."

        def refuse() -> None:
            raise UsageError(clash, "Uninstall one.", code="plugin-conflict")

        settings = {"ignore_unknown_options": True, "allow_extra_args": True}
        return click.Command(cmd_name, callback=refuse, help=clash, context_settings=settings)


@click.group(
    cls=_Commands,
    commands=[verbose.flag(export.export)],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@verbose.flag
@click.version_option(versions.installed("etx-core"), prog_name="etx")
def etx() -> None:
    """Turn a PyTorch model into a verified ExecuTorch program.

    Try: etx recipes, then etx export demo:digits -r RECIPE -o digits.pte
    """


class _WatchedOutput:
    """This wraps stdout to note whether a result was printed. A failure must then not print a second JSON value."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_used = stream, False

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        self.is_used |= bool(text)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it is ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    gc.set_threshold(200_000)  # Importing torch and ExecuTorch makes millions of objects, and no garbage.
    watched: Any = _WatchedOutput(sys.stdout) if "--json" in arguments else None
    with contextlib.redirect_stdout(watched or sys.stdout):
        status, failure = _dispatch(arguments)
    if failure and watched and not watched.is_used:
        output.print_json({"error": {"code": failure.code, "cause": failure.cause, "remedy": failure.remedy}})
    sys.exit(status)


def _dispatch(arguments: list[str]) -> tuple[int, EtxError | None]:
    """Run the command, and return its exit code and its error, if any. The error has been shown on stderr."""
    try:
        with boundary("Unexpected error", "Run with --debug for the traceback, and report it.", code="internal-error"):
            try:
                status = etx.main(arguments, prog_name="etx", standalone_mode=False)
            except click.Abort:
                raise KeyboardInterrupt from None
            except click.ClickException as error:
                error.show()
                kind = UsageError if isinstance(error, click.UsageError) else EtxError
                return error.exit_code, kind(error.format_message(), "--help lists what the command takes.")
            except SystemExit as error:  # This comes from a plugin's command, or from click on a closed pipe.
                status = error.code
    except EtxError as error:
        if "--debug" in arguments:
            traceback.print_exception(error)
        click.echo(f"error: {error}", err=True)
        return error.exit_code, error
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        return 130, EtxError("Interrupted.", code="interrupted")
    return status if isinstance(status, int) else 0, None
