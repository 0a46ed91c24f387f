"""A program on a phone, run by ``enn_executor_runner`` on files of raw tensors."""

from __future__ import annotations

import contextlib
import math
import re
import secrets
import shlex
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type

import etx
from etx_plugin_samsung import _compat
from etx_plugin_samsung.phone import kernels
from etx_plugin_samsung.phone.bridge import Bridge

_RUNNER = "enn_executor_runner"
_TIMED = ["--warm_up", "3", "--num_executions", "10"]
_FIGURES = {"init": "init_ms", "load": "load_ms", "avg": "latency_ms"}
_POLL_SECONDS = 0.1


class RemoteMethod:
    """It has a folder of its own on the device, which ``close`` removes."""

    def __init__(self, program: bytes, method: str, connect: Callable[[], Bridge], executable: Path) -> None:
        plan = _compat.first_plan(program)
        _require_runnable(plan, method, executable)
        self._outputs = [plan.values[index].val for index in plan.outputs]
        self._bridge = connect()
        self._folder = f"/data/local/tmp/etx-{secrets.token_hex(6)}"
        self._executions = 0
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
        # A download that came too late may still be writing when the folder is removed.
        with tempfile.TemporaryDirectory(prefix="etx-enn-", ignore_cleanup_errors=True) as name:
            local, files = Path(name), [f"input_{index}.bin" for index in range(len(inputs))]
            for file, tensor in zip(files, inputs, strict=True):
                (local / file).write_bytes(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
                self._bridge.push(local / file, self._folder)
            pulled = self._download(self._infer_once(files), local / "pulled")
        outputs = [_tensor(f"output_{index}.bin", pulled, spec) for index, spec in enumerate(self._outputs)]
        if not self._is_timed:
            self._is_timed = True
            self._time(files)
        return outputs

    def _infer_once(self, files: Sequence[str]) -> dict[str, int]:
        """Leave the outputs of exactly one inference on the device, and give the size of each file.

        The runner sets the inputs once, and an inference may overwrite them in planned memory. Some builds infer once
        more than ``--num_executions`` says and some do not, which only their statistics tell.
        """
        for _ in range(2):
            failure = None
            try:
                self._run(files, ["--num_executions", str(self._executions), "--output_path", f"{self._folder}/output"])
            except etx.RunError as error:
                failure = error
            statistics, sizes = self._results()
            needed = 0 if _compat.EXTRA_INFERENCE in statistics else 1
            if statistics and needed != self._executions:
                self._executions = needed
            elif failure:
                raise failure
            elif statistics:
                return sizes
        raise etx.RunError(
            f"{_RUNNER} wrote no statistics that tell how often it ran the program.",
            f"Check the device's free space, and that {_RUNNER} fits this ExecuTorch.",
            code="samsung/device-failed",
        )

    def _time(self, files: Sequence[str]) -> None:
        """Repeats run on overwritten inputs. If those are indices they can fail, through no fault of the program."""
        with contextlib.suppress(etx.RunError):
            self._run(files, _TIMED)
            statistics, _ = self._results()
            self.figures = {name: float(statistics[key]) for key, name in _FIGURES.items() if key in statistics}

    def _run(self, files: Sequence[str], flags: Sequence[str]) -> None:
        steps = [
            ["cd", self._folder],
            ["rm", "-rf", "output", "statistics.txt"],  # An earlier call's would pass for this one's.
            ["mkdir", "output"],
            ["chmod", "777", "output"],  # As ExecuTorch's scripts do for the farm.
            ["chmod", "+x", _RUNNER],
            [f"./{_RUNNER}", "--model", "program.pte", "--input", " ".join(files), "--dump_statistics", *flags],
        ]
        self._bridge.shell(_RUNNER, " && ".join(map(shlex.join, steps)))

    def _results(self) -> tuple[dict[str, str], dict[str, int]]:
        """The last run's statistics, and the sizes of its outputs."""
        command = f"cd {self._folder} && {{ cat statistics.txt; wc -c output/*; true; }}"
        said = self._bridge.shell("Listing the outputs", command)
        sizes = {name: int(size) for size, name in re.findall(r"(\d+) output/(\S+)", said)}
        return dict(re.findall(r"^(\w+): (\d+\.\d+)", said, re.MULTILINE)), sizes

    def _download(self, sizes: Mapping[str, int], local: Path) -> dict[str, bytes]:
        """The farm's command can return before the files have arrived."""
        local.mkdir()
        self._bridge.pull(f"{self._folder}/output", local)
        deadline = time.monotonic() + self._bridge.timeout
        while True:
            pulled = {path.name: path.read_bytes() for path in local.rglob("output_*.bin") if path.name in sizes}
            late = [name for name, size in sizes.items() if name not in pulled or len(pulled[name]) < size]
            if not late:
                return pulled
            if time.monotonic() > deadline:
                raise etx.RunError(
                    f"{late[0]} has not arrived from the device after {self._bridge.timeout:g} seconds.",
                    "Check the connection, or raise device_timeout.",
                    code="samsung/device-failed",
                )
            time.sleep(_POLL_SECONDS)


def _require_runnable(plan: Any, method: str, executable: Path) -> None:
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
    called = [f"{operator.name}.{operator.overload}".rstrip(".") for operator in plan.operators]
    if lacking := kernels.missing(executable, [*called, *(delegate.id for delegate in plan.delegates)]):
        raise etx.UnavailableError(
            f"This build of {_RUNNER} lacks {', '.join(lacking)}.",
            kernels.REMEDY if lacking[0].startswith("quantized") else "Link it with the library that registers them.",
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
