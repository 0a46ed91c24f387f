"""Stands in for ``adb`` and ``devicefarm-cli``. The phone is the folder $PHONE, and its shell is a real one."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

tool, *arguments = sys.argv[1:]
phone = os.environ["PHONE"]
with open(f"{phone}.log", "a") as log:
    print(tool, *arguments, file=log)
devices = os.environ.get("DEVICES", "R5CX\tdevice")
if arguments == ["devices"]:
    print(f"* daemon started successfully\nList of devices attached\n{devices}\n")
    sys.exit()
if arguments == ["-C"]:
    print(os.environ.get("RESERVATION", "Device assigned"))
    sys.exit()
if tool == "adb":
    target, arguments = (arguments[1], arguments[2:]) if arguments[0] == "-s" else (None, arguments)
    rows = [row.split("\t") for row in devices.splitlines() if "\tno permissions" not in row]
    # A device on the network also answers to its host alone.
    states = [state for serial, state in rows if target in (None, serial, serial.partition(":")[0])]
    if len(states) != 1 or target == "(no serial number)":
        sys.exit("adb: more than one device/emulator" if states[1:] else f"adb: device '{target}' not found")
    if arguments == ["get-state"]:
        print(states[0])
        sys.exit()
verb, *rest = (argument.replace("/data/local/tmp", phone) for argument in arguments)
if verb in ("push", "-U"):
    shutil.copyfile(rest[0], Path(rest[1]) / Path(rest[0]).name)
elif verb == "pull":
    shutil.copytree(rest[0], Path(rest[1]) / Path(rest[0]).name)
elif verb == "-D":
    # It returns at once, and the files arrive afterwards, first empty and then whole.
    files = {Path(rest[1], Path(rest[0]).name, path.name): path.read_bytes() for path in Path(rest[0]).iterdir()}
    if os.environ.get("DOWNLOAD") != "lost" and not os.fork():
        os.closerange(0, 3)
        for length in (0, None):
            time.sleep(0.15)
            for path, content in files.items():
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content[:length])
        os._exit(0)
else:
    assert verb == ("shell" if tool == "adb" else "-E")
    status = subprocess.run(["sh", "-c", " ".join(rest)]).returncode
    sys.exit(status if tool == "adb" else 0)
