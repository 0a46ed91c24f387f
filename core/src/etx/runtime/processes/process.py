"""The parent's side of a child process that answers requests, so that a crash there becomes an error here."""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import psutil

from etx.errors import RunError

# Elsewhere the system's own libraries do not survive a fork.
CAN_FORK = hasattr(os, "fork") and sys.platform == "linux"
# The child takes this process's import path before it imports anything, so it finds the same plugins.
_START = "import sys; sys.path[:] = sys.argv[2:]; import pkgutil; pkgutil.resolve_name(sys.argv[1])()"
_GRACE_SECONDS, _POLL_SECONDS = 5, 0.005


class Process:
    """A fresh interpreter, or with ``fork`` a copy of this one, that runs ``main``, given as ``module:function``.

    ``title`` and ``remedy`` are for the error when it crashes.
    """

    def __init__(
        self, main: str, title: str, remedy: str, fork: bool = False, variables: Mapping[str, str] | None = None
    ) -> None:
        self._title, self._remedy = title, remedy
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        self._process: Any
        if fork and CAN_FORK:
            from etx.runtime.processes.fork import Fork

            self._process = Fork(pkgutil.resolve_name(main), self._log)
        else:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, main, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, **(variables or {})},
                # A group of its own, so that what it starts is found even after it has gone.
                start_new_session=True,
            )
        self._handle = psutil.Process(self._process.pid)

    def ask(self, request: Any) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            del request  # It may be a copy of a large program, which the child is about to load.
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._crash() from None

    def memory(self) -> int:
        """With that of its own children, and without the libraries' pages, which every process shares."""
        total = 0
        for member in self._family():
            with contextlib.suppress(psutil.Error):
                info = member.memory_info()
                total += info.rss - getattr(info, "shared", 0)
        return total

    def kill_orphans(self) -> None:
        """If it has died, a fork of it may still hold the pipe open, and ``ask`` would wait for that."""
        if not is_alive(self._handle):
            self._signal([], kill=True)

    def stop(self) -> None:
        """End it and all that it started. A runner that is cleaning up gets a moment."""
        family = self._family()
        for kill in (False, True) if self._process.returncode is None else ():
            self._signal(family, kill)
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(map(is_alive, family)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._handle, *self._handle.children(recursive=True)]
        except psutil.Error:
            return []

    def _signal(self, family: list[psutil.Process], kill: bool) -> None:
        """Once for each, because a second signal would interrupt its cleaning up."""
        has_groups = hasattr(os, "killpg")
        for member in family:
            with contextlib.suppress(psutil.Error, OSError):
                if not has_groups or os.getpgid(member.pid) != self._process.pid:
                    (member.kill if kill else member.terminate)()
        if has_groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL if kill else signal.SIGTERM)

    def _crash(self) -> RunError:
        status = self._process.wait()
        self._signal([], kill=True)
        name = next((item.name for item in signal.Signals if item == -status), "unnamed")
        how = f"signal {-status}, {name}" if status < 0 else f"exit code {status}"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        last = f" Its last words: {lines[-1].strip()[:300]}" if lines else ""
        cause = f"{self._title} crashed ({how}).{last}"
        if name in ("SIGKILL", "SIGTERM"):
            return RunError(cause, "Something stopped it, perhaps for lack of memory. Try again.", code="killed")
        return RunError(cause, self._remedy, code="crashed")


def is_alive(process: psutil.Process) -> bool:
    """An orphan that has ended may stay a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
