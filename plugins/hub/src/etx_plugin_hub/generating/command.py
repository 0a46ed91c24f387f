"""``etx generate``."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import etx
from etx_plugin_hub import limits

if TYPE_CHECKING:
    from etx_plugin_hub.generating.generator import Generator
    from etx_plugin_hub.generating.run import Generation

_STOPS = {
    "end-token": "the model's end token",
    "stop-string": "one of the model's stop strings",
    "max-tokens": "the length limit, which --max-tokens sets",
    "context": "the end of the context",
}
# An emulator's would mean nothing.
_NO_TIMES: dict[str, Any] = dict.fromkeys(
    ("time_to_first_token_ms", "prefill_tokens_per_second", "decode_tokens_per_second")
)
_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("path", metavar="OUT.pte", type=_PATH)
@click.argument("prompt", required=False)
@click.option("--audio", type=_PATH, metavar="FILE", help="The recording to transcribe: WAV, FLAC, Ogg or MP3.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Stop after this many new tokens.")
@click.option("--temperature", type=click.FloatRange(0), default=0.0, metavar="T", help="0, the default, is greedy.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--no-guess", is_flag=True, help="Compute one token a call, also where the text repeats itself.")
@etx.runner_flags
@click.option("--debug", is_flag=True, help="Show tracebacks and logs.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")
def generate(
    path: Path,
    prompt: str | None,
    audio: Path | None,
    raw: bool,
    no_guess: bool,
    runner: str | None,
    runner_options: dict[str, Any],
    debug: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Generate text with a program, from a PROMPT or a recording.

    With neither, the prompt is read from standard input. On a terminal, that is a chat.
    """
    if prompt is not None and audio is not None:
        raise etx.UsageError("Both a prompt and --audio were given.", "Give one of them.")
    chosen = etx.get_runner(runner, **runner_options) if runner else None
    from etx_plugin_hub.generating.generator import Generator

    with _quiet(debug):
        generator = Generator(etx.load(path, runner=chosen), guess=not no_guess)
    if generator.takes_audio and audio is None:
        raise etx.UsageError("The program takes audio.", "Give it --audio FILE.", code="bad-input")
    settings["on_text"] = None if as_json else lambda text: click.echo(_printable(text), nl=False)

    def show(action: Callable[..., Generation], given: Any, **more: Any) -> None:
        with _quiet(debug):
            result = action(given, **settings, **more)
        _report(dataclasses.replace(result, **_NO_TIMES) if chosen and chosen.is_emulated else result, as_json)

    if audio is not None:
        show(generator.transcribe, audio)
    elif prompt is None and sys.stdin.isatty() and not as_json:
        _chat(generator, show, raw)
    else:
        show(generator.generate, _from_input() if prompt is None else prompt, raw=raw)


def _chat(generator: Generator, show: Callable[..., None], raw: bool) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives input() its editing keys.
    remembers = generator.has_chat_template and not raw
    how = "/new starts anew" if remembers else "With no chat template, each line is a prompt of its own"
    click.echo(f"{how}. Ctrl-C stops an answer, and Ctrl-D leaves.", err=True)
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            click.echo()
            return
        try:
            if line == "/new":
                generator.reset()
            elif line:
                show(generator.chat, line) if remembers else show(generator.generate, line, raw=raw)
        except KeyboardInterrupt:
            click.echo("\nStopped. That turn is forgotten.", err=True)
        except etx.UsageError as error:
            is_full = remembers and error.code == "hub/prompt-too-long"
            click.echo(f"error: {error.cause}\n{'/new starts anew.' if is_full else error.remedy}", err=True)


def _from_input() -> str:
    content = sys.stdin.buffer.read(limits.MAX_LINE_CHARACTERS + 1)
    if len(content) > limits.MAX_LINE_CHARACTERS:
        raise limits.too_long("The prompt", "Shorten it.")
    if b"\0" in content:
        raise etx.UsageError("The prompt has NUL characters, as UTF-16 does.", "Give it in UTF-8.", code="bad-input")
    return content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").removesuffix("\n")


def _printable(text: str) -> str:
    """A model's escape character would drive the terminal, and not every stream can encode every character."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.replace("\x1b", "\ufffd").encode(encoding, "replace").decode(encoding)


def _report(result: Generation, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result), indent=2))
        return
    click.echo()
    count, speed = len(result.tokens), result.decode_tokens_per_second
    figures = f"{count} token{'s' * (count > 1)}" + (f", {speed:.0f} a second" if speed else "")
    click.echo(f"Stopped at {_STOPS[result.stop_reason]}: {figures}.", err=True)


@contextlib.contextmanager
def _quiet(debug: bool) -> Iterator[None]:
    """The runtime logs to ``sys.stderr``. What it says of a failure is in the error."""
    with contextlib.nullcontext() if debug else contextlib.redirect_stderr(io.StringIO()):
        yield
