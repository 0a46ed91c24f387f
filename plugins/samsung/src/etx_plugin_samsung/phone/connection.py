"""Choose the phone: one of adb's, or the one that the user has reserved on the device farm."""

from __future__ import annotations

import os
import re

import etx
from etx_plugin_samsung.phone.bridge import Bridge

_ADB_VERBS = ("push", "pull", "shell")


def tool(device: str) -> str:
    return "adb" if device.startswith("adb") else "devicefarm-cli"


def connect(device: str, timeout: float) -> Bridge:
    if tool(device) == "adb":
        return _adb(device.partition(":")[2] or os.environ.get("ANDROID_SERIAL", ""), timeout)
    return _farm(timeout)


def _failure(cause: str, remedy: str) -> etx.RunError:
    return etx.RunError(cause, remedy, code="samsung/device-failed")


def _farm(timeout: float) -> Bridge:
    """The wait in the farm's queue has no bound, and one reservation serves many exports, so it is the user's."""
    from etx_plugin_samsung import _compat

    bridge = Bridge(("devicefarm-cli",), ("-U", "-D", "-E"), timeout)
    said = bridge.call("Asking for the reservation", "-C", check=False)
    if not _compat.farm_has_assigned(said):
        raise _failure(
            f"The device farm has assigned no device: {' '.join(said.split())[-200:] or 'it said nothing'}",
            "Queue for one with devicefarm-cli -Q, and wait until devicefarm-cli -C says that it is assigned. "
            "Release it afterwards with devicefarm-cli -d.",
        )
    return bridge


def _adb(serial: str, timeout: float) -> Bridge:
    from etx_plugin_samsung import _compat

    adb = Bridge(("adb",), _ADB_VERBS, timeout)
    # Only the tab divides a row: a serial and a state may both have spaces.
    listed = re.findall(r"^(.+)\t(.+)$", adb.call("Listing the devices", "devices"), re.MULTILINE)
    if not listed:
        raise _failure("adb finds no device.", "Connect the phone, and turn on USB debugging.")
    found = [(name, state) for name, state in listed if serial in ("", name)]
    if not found:
        # adb also knows a device by its host without the port, or as model:NAME.
        try:
            found = [(serial, adb.call("Finding the device", "-s", serial, "get-state").strip())]
        except etx.RunError:
            raise _failure(
                f"adb finds no device with the serial {serial}.",
                f"It finds: {', '.join(name for name, _ in listed)}. Correct device=adb:SERIAL or ANDROID_SERIAL.",
            ) from None
    # As adb does, pass over the devices that it may not open.
    found = [(name, state) for name, state in found if not state.startswith(_compat.ADB_NO_PERMISSIONS)] or found[:1]
    if len(found) > 1:
        raise _failure(
            f"adb finds several devices: {', '.join(name for name, _ in found)}.",
            "Choose one with device=adb:SERIAL or ANDROID_SERIAL.",
        )
    ((name, state),) = found
    if state.startswith(_compat.ADB_NO_PERMISSIONS):
        raise _failure(
            f"adb may not open the device {name}: {state}",
            "Add a udev rule for the phone, join the group that it names, such as plugdev, and reconnect the phone.",
        )
    if state != "device":
        raise _failure(f"The device {name} is {state}.", "Reconnect it, and allow debugging on it.")
    return adb if name == _compat.ADB_NO_SERIAL else Bridge(("adb", "-s", name), _ADB_VERBS, timeout)
