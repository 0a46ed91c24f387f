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

    def shell(self, what: str, command: str) -> None:
        # Not every bridge passes the remote exit status on.
        said = self.call(what, self.verbs[2], f'{command} || echo "{_FAILED} $?"')
        if status := re.search(rf"^{_FAILED} (\d+)", said, re.MULTILINE):
            raise self._failure(what, int(status[1]), said.replace(status[0], ""))

    def call(self, what: str, *arguments: str) -> str:
        try:
            done = subprocess.run(
                [*self.program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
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
            raise etx.UnavailableError(f"{self.program[0]} cannot start: {error.strerror}.", "Install it.") from None
        if done.returncode:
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


def tool(device: str) -> str:
    return "adb" if device.startswith("adb") else "devicefarm-cli"


def connect(device: str, timeout: float) -> Bridge:
    if tool(device) != "adb":
        return Bridge((tool(device),), ("-U", "-D", "-E"), timeout)
    verbs = ("push", "pull", "shell")
    listing = Bridge(("adb",), verbs, timeout).call("Listing the devices", "devices")
    states = dict(re.findall(r"^(\S+)\t(\w+)", listing, re.MULTILINE))
    serial, attached = device.partition(":")[2], ", ".join(states)
    if not states:
        raise etx.RunError(
            "adb finds no device.", "Connect the phone, and turn on USB debugging.", code="samsung/device-failed"
        )
    if not serial and len(states) > 1:
        raise etx.RunError(
            f"adb finds several devices: {attached}.",
            "Choose one with device=adb:SERIAL.",
            code="samsung/device-failed",
        )
    serial = serial or attached
    if serial not in states:
        raise etx.RunError(
            f"adb finds no device with the serial {serial}.", f"It finds: {attached}.", code="samsung/device-failed"
        )
    if states[serial] != "device":
        raise etx.RunError(
            f"The device {serial} is {states[serial]}.",
            "Reconnect it, and allow debugging on it.",
            code="samsung/device-failed",
        )
    return Bridge(("adb", "-s", serial), verbs, timeout)
