"""This is the parent's side of a child process that calls functions. A crash there becomes an exception here."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from etx.errors import EtxError, RunError, boundary
from etx.runtime.processes import channel

# On other systems, the system's own libraries do not survive a fork.
CAN_FORK = hasattr(os, "fork") and sys.platform == "linux"
# The child takes this process's import path before it imports anything, so it finds the same plugins.
_START = "import sys; sys.path[:] = sys.argv[1:]; from etx.runtime.processes.channel import serve; serve(*{!r})"
_GRACE_SECONDS, _POLL_SECONDS = 5, 0.005


# Pebble and the other libraries on multiprocessing do not fit here. They run a user's script again unless it has a
# __main__ guard, cannot start in a daemonic process such as a Dask worker, and leave a worker's own children running.
class Process:
    """A child process: a new interpreter with ``variables`` added to its environment, or with ``fork`` a copy of this.

    ``title`` and ``remedy`` go into the error if it crashes. ``serving`` holds the arguments for ``channel.serve``.
    """

    def __init__(
        self,
        title: str,
        remedy: str,
        serving: Sequence[str],
        fork: bool = False,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._title, self._remedy, self.has_ended = title, remedy, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        (stdin, requests), (replies, stdout) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        if fork and CAN_FORK:
            pid = os.fork() or channel.serve_in_fork((stdin, stdout, self._log.fileno()), *serving)
            self._handle = psutil.Process(pid)
        else:
            self._handle = psutil.Popen(
                [sys.executable, "-c", _START.format(serving), *map(os.path.abspath, sys.path)],
                stdin=stdin,
                stdout=stdout,
                stderr=self._log,
                env={**os.environ, **(variables or {})},
                start_new_session=True,  # The process group finds its children even after it has died.
            )
        os.close(stdin)
        os.close(stdout)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``function(*arguments)``, computed in the child. A failure or a crash raises an ``EtxError``."""
        remedy = "It must be picklable, so a runner's load must be a module-level function."
        with boundary("The work cannot be sent to a child process", remedy, code="plugin-failed"):
            request = pickle.dumps((function, arguments))
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            del request  # It may be a copy of a large program, which the child is about to load.
            result = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._crash() from None
        if isinstance(result, EtxError):
            raise result
        return result

    def memory(self) -> int:
        """Return the bytes that the process and its children use, without the library pages that processes share."""
        total = 0
        for member in self._process_tree():
            with contextlib.suppress(psutil.Error):
                info = member.memory_info()
                total += info.rss - getattr(info, "shared", 0)
        return total

    def kill_orphans(self) -> None:
        """If the process has died, kill its forks. They hold its pipe open, and ``call`` would wait for them."""
        if not is_alive(self._handle):
            self._signal([], kill=True)

    def stop(self) -> None:
        """End the process and all of its children. A runner that is cleaning up gets a moment to finish."""
        family = self._process_tree()
        for kill in (False, True) if not self.has_ended else ():
            self._signal(family, kill)
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(map(is_alive, family)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        self._wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def _wait(self) -> int:
        status, self.has_ended = self._handle.wait(), True
        return int(status or 0)

    def _process_tree(self) -> list[psutil.Process]:
        try:
            return [self._handle, *self._handle.children(recursive=True)]
        except psutil.Error:
            return []

    def _signal(self, family: list[psutil.Process], kill: bool) -> None:
        """Signal the process group, and each child that has left it. A second signal would interrupt a cleanup."""
        has_groups = hasattr(os, "killpg")
        for member in family:
            with contextlib.suppress(psutil.Error, OSError):
                if not has_groups or os.getpgid(member.pid) != self._handle.pid:
                    (member.kill if kill else member.terminate)()
        if has_groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._handle.pid, signal.SIGKILL if kill else signal.SIGTERM)

    def _crash(self) -> RunError:
        status = self._wait()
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
    """Tell whether the process still runs. psutil counts a zombie as running, and an orphan may stay one for ever."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
