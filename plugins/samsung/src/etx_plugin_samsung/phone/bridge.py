"""Files and commands to a phone, over adb or Samsung's device farm. No local shell is involved."""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import etx

_FAILED = "etx-exit-status"


@dataclass(frozen=True)
class Bridge:
    """``program`` starts every command line, and each verb follows it."""

    program: tuple[str, ...]
    verbs: tuple[str, str, str]
    timeout: float

    def push(self, local: Path, remote_folder: str) -> None:
        self.call(f"Copying {local.name} to the device", self.verbs[0], str(local), remote_folder)

    def pull(self, remote: str, local_folder: Path) -> None:
        self.call("Copying the outputs from the device", self.verbs[1], remote, str(local_folder))

    def shell(self, what: str, command: str) -> str:
        # Not every bridge passes the remote exit status on.
        said = self.call(what, self.verbs[2], f'{command} || echo "{_FAILED} $?"')
        if status := re.search(rf"^{_FAILED} (\d+)", said, re.MULTILINE):
            raise self._failure(what, int(status[1]), said.replace(status[0], ""))
        return said

    def call(self, what: str, *arguments: str, check: bool = True) -> str:
        try:
            done = subprocess.run(
                [*self.program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                timeout=self.timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise etx.RunError(
                f"{what} timed out after {self.timeout:g} seconds.",
                "Check the connection, or raise device_timeout.",
                code="samsung/device-failed",
            ) from None
        except OSError as error:
            raise etx.UnavailableError(
                f"{self.program[0]} cannot start: {error.strerror}.", "Install it.", code="no-runner"
            ) from None
        if check and done.returncode:
            raise self._failure(what, done.returncode, done.stdout)
        return done.stdout

    @staticmethod
    def _failure(what: str, status: int, said: str) -> etx.RunError:
        last = " ".join(line.strip() for line in said.strip().splitlines()[-3:])[-400:]
        return etx.RunError(
            f"{what} failed with exit code {status}: {last or 'it said nothing'}",
            "Check that the device is reachable, and that the chipset and enn_executor_runner are its own.",
            code="samsung/device-failed",
        )
