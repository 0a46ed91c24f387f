import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

DOUBLES = Path(__file__).parent / "doubles"
KERNELS = ["quantize_per_tensor", "dequantize_per_tensor", "dequantize_per_channel"]


@pytest.fixture(autouse=True)
def _nothing_configured(request, monkeypatch):
    """No test reaches a developer's own SDK or phone, except those that are for just that."""
    for name in list(os.environ) if not request.node.get_closest_marker("hardware") else ():
        if name.startswith(("ETX_SAMSUNG_", "EXYNOS_", "ANDROID_SERIAL")):
            monkeypatch.delenv(name)


@pytest.fixture
def sdk(monkeypatch):
    monkeypatch.setenv("ETX_SAMSUNG_NATIVE_DIR", str(DOUBLES))


@pytest.fixture
def graphs_in():
    """The graphs that ExecuTorch's builders gave the doubles, from a program's bytes."""
    return lambda buffer: [json.loads(text) for text in re.findall(b"<enn>(.*?)</enn>", buffer, re.DOTALL)]


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """Stand-in bridges, first on the PATH. Gives the options for one of them."""
    folder, tools = tmp_path / "phone", tmp_path / "my tools"
    folder.mkdir()
    tools.mkdir()
    scripts = {name: ("bridge.py", name) for name in ("adb", "devicefarm-cli")}
    for name, (script, *first) in (scripts | {"the runner": ("enn_executor_runner.py",)}).items():
        command = shlex.join([sys.executable, str(DOUBLES / script), *first])
        (tools / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tools / name).chmod(0o755)
    # A runner's file has the name of each kernel that it links.
    with (tools / "the runner").open("a") as file:
        file.writelines(f"# quantized_decomposed::{kernel}.out\n" for kernel in KERNELS)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PHONE", str(folder))
    yield lambda device="adb": {"device": device, "executor_runner": tools / "the runner"}
    assert not list(folder.iterdir()), "files were left on the device"
