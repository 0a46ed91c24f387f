"""Stands in for ``adb`` and ``devicefarm-cli``. The phone is the folder $PHONE, and its shell is a real one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

tool, *arguments = sys.argv[1:]
phone = os.environ["PHONE"]
with open(f"{phone}.log", "a") as log:
    print(tool, *arguments, file=log)
if arguments == ["devices"]:
    print("* daemon started successfully\nList of devices attached")
    print(os.environ.get("DEVICES", "R5CX\tdevice"))
    sys.exit()
if tool == "adb":
    assert arguments[0] == "-s"
    arguments = arguments[2:]
verb, *rest = (argument.replace("/data/local/tmp", phone) for argument in arguments)
if verb in ("push", "-U"):
    shutil.copyfile(rest[0], Path(rest[1]) / Path(rest[0]).name)
elif verb in ("pull", "-D"):
    shutil.copytree(rest[0], Path(rest[1]) / Path(rest[0]).name)
else:
    assert verb == ("shell" if tool == "adb" else "-E")
    status = subprocess.run(["sh", "-c", " ".join(rest)]).returncode
    sys.exit(status if tool == "adb" else 0)
