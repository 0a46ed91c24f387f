"""These are the exceptions of etx. Each has a code, a cause, a remedy and an exit code."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import subprocess
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

# The folders of the core and of its built-in plugins, each with a final separator.
OWN_FOLDERS = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("etx", "etx_builtins"))


class EtxError(Exception):
    """The base class of every error that etx raises. Its text is the cause, followed by the remedy.

    The wording may change between releases and ``code`` does not, so tell errors apart by their code. If a pass caused
    the error, ``pass_name`` is the full name of that pass.
    """

    exit_code = 1
    code = "failed"
    pass_name: str | None = None

    def __init__(self, cause: str, remedy: str = "", *, code: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy
        if code is not None:
            self.code = code

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class ExportError(EtxError):
    """The model could not be captured, quantized, lowered or saved."""

    code = "export-failed"


class RunError(EtxError):
    """A program could not be loaded or run."""

    code = "run-failed"


class UsageError(EtxError):
    """A name, option, file or input is wrong."""

    exit_code = 2
    code = "bad-usage"


class VerificationError(EtxError):
    """The program does not match the model, or misses a budget."""

    exit_code = 3
    code = "verification-failed"
    #: This is true if no step has a fault, and quantization alone has made the program too inaccurate.
    is_quantization_loss = False
    #: The ``.npz`` file that holds the input which reproduces the failure, if there is one.
    inputs_path: Path | None = None
    _calls: Sequence[Mapping[str, Any]] = ()
    # If quantization loss broke a default floor, this holds the method's name and the samples that show the loss.
    _missed: tuple[str, Sequence[Any]] | None = None


class UnavailableError(EtxError):
    """The recipe needs something that this machine lacks."""

    exit_code = 4
    code = "unavailable"


class EtxWarning(UserWarning):
    """The work was done, but something needs the user's attention. ``code`` identifies the kind of warning."""

    code = "other"

    def __init__(self, *message: object, code: str | None = None) -> None:
        super().__init__(*message)
        if code is not None:
            self.code = code


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a remedy for a misspelled name: the closest known name, else ``otherwise``, else a list of all names."""
    choices = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean {choices[nearest[0]]}?"
    return otherwise or f"Choose from: {', '.join(choices.values()) or '(none)'}."


def chain(error: BaseException) -> list[BaseException]:
    """Return ``error`` and its explicit causes, outermost first."""
    links = [error]
    while links[-1].__cause__ is not None and links[-1].__cause__ not in links:
        links.append(links[-1].__cause__)
    return links


def describe(error: BaseException) -> str:
    """Describe an exception from outside etx in one line, with the user's file and line if the traceback has them."""
    # ExecuTorch's pass managers wrap the real error in a bare Exception.
    real = next((link for link in chain(error) if type(link) is not Exception), error)
    if isinstance(real, SyntaxError) and real.filename:
        return f"{type(real).__name__}: {real.msg} ({real.filename}, line {real.lineno})"
    said = _abridge(_message_lines(real))
    text = f"{type(real).__name__}: {said}" if said else type(real).__name__
    frames = [
        frame
        for link in chain(error)
        for frame in traceback.extract_tb(link.__traceback__)
        if is_user_code(frame.filename)
    ]
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else text


def _message_lines(error: BaseException) -> list[str]:
    """Return the distinct lines of an exception's message, and of the output of any subprocess that caused it."""
    text = str(error).strip()
    frames = traceback.extract_tb(error.__traceback__)
    if frames and "torch" in Path(frames[-1].filename).parts:
        text = text.partition("\n\n")[0]  # The rest is graphs, and advice on debugging torch.
    for link in (*chain(error), error.__context__):
        if isinstance(link, subprocess.CalledProcessError | subprocess.TimeoutExpired):
            if link is error and isinstance(link.cmd, list | tuple):  # The arguments would fill the line.
                text = text.replace(str(link.cmd), str(link.cmd[0]))
            for output in filter(None, (link.stdout, link.stderr)):
                text += f"\n{output.decode(errors='replace') if isinstance(output, bytes) else output}"
    lines = (" ".join(line.split()) for line in re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines())
    return list(dict.fromkeys(line[:300] for line in lines if re.search(r"\w", line)))


def _abridge(lines: list[str], room: int = 600) -> str:
    """Join the most informative lines into about ``room`` characters.

    A compiler starts with a banner, and gives its reason in a line that says "error", or else near the end.
    """
    flagged = [index for index, line in enumerate(lines) if re.search(r"(error|fatal)\b", line, re.IGNORECASE)]
    flagged = [index for index in flagged if index][:3]
    wanted = [0, *flagged[:1], len(lines) - 1, *flagged, *(index + 1 for index in flagged), 1]
    kept: list[int] = []
    for index in dict.fromkeys([*wanted, *reversed(range(len(lines)))]):
        if 0 <= index < len(lines):
            if (room := room - len(lines[index]) - len(" | ... ")) < 0 and len(kept) > 1:
                break
            kept.append(index)
    return " | ".join(("... " if index and index - 1 not in kept else "") + lines[index] for index in sorted(kept))


def is_user_code(filename: str) -> bool:
    """Tell whether a file may hold the user's code, as opposed to that of etx, a framework or Python itself."""
    path = Path(filename)
    if filename.startswith(("<", *OWN_FOLDERS)) or not path.is_file():
        return False
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        # The frameworks only pass errors on. Any other installed package may hold the user's model.
        frameworks = {"torch", "torchao", "executorch", "pluggy", "numpy", "sympy"}
        return not frameworks & set(path.parts) and not path.match("torchvision/ops/*")
    return not path.is_relative_to(sysconfig.get_path("stdlib"))


@contextlib.contextmanager
def boundary(
    what: str, remedy: str = "", kind: type[EtxError] = ExportError, *, code: str | None = None
) -> Iterator[None]:
    """Turn any exception from the user's, a plugin's or a library's code into a short error of the class ``kind``."""
    try:
        yield
    except EtxError:
        raise
    except (Exception, SystemExit) as error:
        ours = next((link for link in chain(error) if isinstance(link, EtxError)), None)
        if ours is not None:
            raise ours from ours.__cause__
        raise kind(f"{what}: {describe(error)}", remedy, code=code) from error
