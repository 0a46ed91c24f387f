"""A program on a phone, run by ``enn_executor_runner`` on files of raw tensors."""

from __future__ import annotations

import contextlib
import math
import re
import secrets
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type

import etx
from etx_plugin_samsung import _compat
from etx_plugin_samsung.phone.bridge import Bridge

_RUNNER = "enn_executor_runner"
_TIMED = ["--warm_up", "3", "--num_executions", "10", "--dump_statistics"]
_FIGURES = {"init": "init_ms", "load": "load_ms", "avg": "latency_ms"}


class RemoteMethod:
    """It has a folder of its own on the device, which ``close`` removes."""

    def __init__(self, program: bytes, method: str, connect: Callable[[], Bridge], executable: Path) -> None:
        plan = _compat.first_plan(program)
        _require_runnable(plan, method)
        self._outputs = [plan.values[index].val for index in plan.outputs]
        self._bridge = connect()
        self._folder = f"/data/local/tmp/etx-{secrets.token_hex(6)}"
        self._is_timed = False
        self.figures: dict[str, float] = {}
        self.close = weakref.finalize(self, _remove, self._bridge, self._folder)
        with contextlib.ExitStack() as on_failure, tempfile.TemporaryDirectory(prefix="etx-enn-") as name:
            on_failure.callback(self.close)
            self._bridge.shell("Making a folder on the device", shlex.join(["mkdir", "-p", self._folder]))
            (Path(name) / "program.pte").write_bytes(program)
            shutil.copyfile(executable, Path(name) / _RUNNER)
            for file in ("program.pte", _RUNNER):
                self._bridge.push(Path(name) / file, self._folder)
            on_failure.pop_all()

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with tempfile.TemporaryDirectory(prefix="etx-enn-") as name:
            local, files = Path(name), [f"input_{index}.bin" for index in range(len(inputs))]
            for file, tensor in zip(files, inputs, strict=True):
                (local / file).write_bytes(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
                self._bridge.push(local / file, self._folder)
            self._bridge.shell(_RUNNER, self._command(files))
            (local / "pulled").mkdir()
            self._bridge.pull(f"{self._folder}/output", local / "pulled")
            pulled = {path.name: path.read_bytes() for path in (local / "pulled").rglob("*") if path.is_file()}
        self._is_timed = True
        for key, value in re.findall(r"^(\w+): *(\d+\.?\d*)", pulled.get("statistics.txt", b"").decode(), re.MULTILINE):
            self.figures[_FIGURES.get(key, key)] = float(value)
        return [_tensor(f"output_{index}.bin", pulled, spec) for index, spec in enumerate(self._outputs)]

    def _command(self, files: list[str]) -> str:
        """The first call is also timed."""
        output = f"{self._folder}/output"
        run = [f"./{_RUNNER}", "--model", "program.pte", "--input", " ".join(files), "--output_path", output]
        steps = [
            ["cd", self._folder],
            ["rm", "-rf", output],  # An earlier call's outputs would pass for this one's.
            ["mkdir", "-p", output],
            ["chmod", "+x", _RUNNER],
            run if self._is_timed else [*run, *_TIMED],
        ]
        keep = "" if self._is_timed else " && { cp statistics.txt output/ 2>/dev/null; true; }"
        return " && ".join(map(shlex.join, steps)) + keep


def _require_runnable(plan: Any, method: str) -> None:
    if plan.name != method:
        raise etx.UnavailableError(
            f"{_RUNNER} runs only a program's first method, {plan.name}.", "Export each alone.", code="no-runner"
        )
    if any(getattr(value.val, "allocation_info", None) and value.val.data_buffer_idx for value in plan.values):
        raise etx.UnavailableError(
            f"{_RUNNER} starts afresh for each call, so it cannot run a model with state.",
            "Pass the state as an input and an output.",
            code="no-runner",
        )


def _remove(bridge: Bridge, folder: str) -> None:
    with contextlib.suppress(etx.EtxError):  # The device may be gone, which is reported already.
        bridge.shell("Cleaning up", shlex.join(["rm", "-rf", folder]))


def _tensor(name: str, pulled: dict[str, bytes], spec: Any) -> torch.Tensor:
    dtype = get_scalar_type(ScalarType(spec.scalar_type))
    size = math.prod(spec.sizes) * dtype.itemsize
    if name not in pulled or len(pulled[name]) != size:
        problem = f"has {len(pulled[name])} bytes, not {size}" if name in pulled else "is missing"
        raise etx.RunError(
            f"The device's {name} {problem}.",
            f"Check the device's free space, and that {_RUNNER} fits this ExecuTorch.",
            code="samsung/device-failed",
        )
    return torch.frombuffer(bytearray(pulled[name] + bytes(dtype.itemsize)), dtype=dtype)[:-1].reshape(spec.sizes)
