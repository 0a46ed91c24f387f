"""``deploy/ssh`` starts the C++ runner on a Linux board, through the user's own ssh."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

import pydantic

import etx
from etx_plugin_deploy import cache, libraries
from etx_plugin_deploy.logs import last_line
from etx_plugin_deploy.runners import kit, methods, tools
from etx_plugin_deploy.runners.session import Launch, Session

_SSH_FAILED, _NO_FOLDER, _CANNOT_EXECUTE = 255, 73, 126
_KILL_SECONDS = 5


class Options(tools.Options):
    host: str = pydantic.Field(
        description="As ssh takes it: a name from its configuration, user@host, or a ssh:// URI."
    )
    config: str | None = pydantic.Field(None, description="A configuration file for ssh, in place of the usual ones.")
    folder: str | None = pydantic.Field(None, description="Where on the board to unpack the runner, if not in /tmp.")

    @pydantic.field_validator("host")
    @classmethod
    def _is_a_name(cls, host: str) -> str:
        if not host or host.startswith("-") or not host.isprintable() or set(host) & set(" '\"`$;&|<>(){}\\"):
            raise ValueError("that is not the name of a host")
        return host


SPEC = etx.RunnerSpec("ssh", "A Linux board, named by -R host=NAME, through your own ssh", Options)


def checks(options: Options) -> list[etx.Check]:
    """Check only for ssh. Which compiler is needed is not known until the board has answered."""
    return tools.on_linux(tools.SSH.check())


def create(name: str, options: Options, progress: cache.Progress) -> etx.Runner:
    ssh = [
        str(tools.SSH.required()),
        *(["-F", os.path.abspath(os.path.expanduser(options.config))] if options.config else []),
    ]
    # Nobody could answer a prompt, and a connection that is lost without a word must end too.
    for setting in ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "RemoteCommand=none"):
        ssh += ["-o", setting]
    ssh += ["-T", "--", options.host]
    progress(f"Connecting to {options.host}")
    built = kit.built(_architecture(ssh, options), options.compiler, progress)
    archive = cache.made(f"{built.folder.name}-archive", functools.partial(_pack, built), progress) / "kit.tar.gz"
    launch = Launch(
        f"The runner on {options.host}",
        [*ssh, _in_sh(_script(built, archive.stat().st_size, options.folder))],
        options.timeout,
        built.delegate_library,
        upload=archive,
        explain=functools.partial(_explain, options.host),
        kill=functools.partial(_kill, ssh),
    )
    progress(f"Starting the runner on {options.host}")
    Session(launch).close()
    return methods.runner(name, launch, f"It ran on an {built.architecture} board.")


def _architecture(ssh: Sequence[str], options: Options) -> str:
    try:
        done = subprocess.run(
            [*ssh, "uname -sm"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=options.timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise etx.RunError(
            f"{options.host} gave no answer for {options.timeout:g} s.", "Check the board.", code="timeout"
        ) from None
    if done.returncode:
        raise etx.UnavailableError(
            f"ssh could not reach {options.host}. {last_line(done.stderr)}",
            f"`ssh {options.host} true` must work, and ask nothing: use a key, and accept the board's own once.",
            code="deploy/no-connection",
        )
    system, _, architecture = last_line(done.stdout).partition(" ")
    if system != "Linux" or architecture not in libraries.ARCHITECTURES:
        raise etx.UnavailableError(
            f"{options.host} is {system} on {architecture}, for which ExecuTorch has no libraries.",
            f"Use a board with 64-bit Linux: {' or '.join(libraries.ARCHITECTURES)}.",
            code="no-runner",
        )
    return architecture


def _pack(built: kit.Kit, into: Path) -> None:
    with tarfile.open(into / "kit.tar.gz", "w:gz", compresslevel=3) as archive:
        for path in built.folder.iterdir():
            archive.add(path, path.name)


def _script(built: kit.Kit, size: int, folder: str | None) -> str:
    """Return the shell script that unpacks and starts the runner on the board.

    The runner removes its folder as soon as it has started. If it never starts, the shell removes the folder.
    """
    parent = shlex.quote(folder.removeprefix("~/")) if folder else '"${TMPDIR:-/tmp}"'
    steps = [
        f'cd -- {parent} && d=$(mktemp -d "$PWD/etx-runner.XXXXXX") || exit {_NO_FOLDER}',
        "trap 'rm -rf \"$d\"' EXIT",
        "trap 'exit 1' HUP INT TERM PIPE",
        f'cd "$d" && head -c {size} | tar -xzmof - || exit {_NO_FOLDER}',
        f'{shlex.join(built.command)} --remove "$d"',
    ]
    return "; ".join(steps)


def _in_sh(script: str) -> str:
    """Wrap a script in ``sh -c``, because the user's login shell may be of any kind."""
    return shlex.join(["sh", "-c", script])


def _explain(host: str, status: int, log: str) -> etx.EtxError | None:
    if status == _SSH_FAILED or status < 0:
        return etx.UnavailableError(  # It says nothing about the program.
            f"The connection to {host} was lost. {last_line(log)}".strip(),
            "Check the board's power and the network, and try again.",
            code="deploy/no-connection",
        )
    if status in (_NO_FOLDER, _CANNOT_EXECUTE):
        return etx.UnavailableError(
            f"The runner could not be unpacked or started on {host}. {last_line(log)}",
            "With -R folder=PATH, name a folder there that has 30 MB free and allows programs to run.",
            code="cannot-write",
        )
    return None


def _kill(ssh: Sequence[str], pid: int) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        command = [*ssh, f"kill -9 {pid}"]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_KILL_SECONDS, check=False)
