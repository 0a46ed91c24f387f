"""Whole exports, each in a process of its own: their time, their CPU time, and the most memory that they hold."""

from __future__ import annotations

import contextlib
import math
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from measure import print_table

SIZES = ("135M", "360M")
_ROUNDING_ONLY = ("--skip-pass", "common/smooth", "--skip-pass", "common/gptq", "--max-kl", "1")
# Each program's file, with the flags that make it. Fitting the second would take minutes, and leave its speed as it is.
_PROGRAMS = {"int4.pte": ("-r", "xnnpack/int4"), "grouped.pte": ("-r", "xnnpack/int4-grouped", *_ROUNDING_ONLY)}


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Model:
    """A model of the hub, and the folder for what is built from it."""

    name: str
    folder: Path

    def export(self, file: str, watch_memory: bool = False) -> Cost:
        model = f"hf:{self.name}", "-M", "task=text-generation", *_PROGRAMS[file]
        return cost_of("-m", "etx", "export", *model, "-o", self.folder / file, "--no-cache", watch_memory=watch_memory)

    def program(self, file: str) -> Path:
        if not (self.folder / file).exists():
            self.export(file)
        return self.folder / file


def _memory(process: psutil.Process) -> int:
    """Of it and its children. A page that they share counts once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def cost_of(*arguments: object, watch_memory: bool = False) -> Cost:
    start, peak, used = time.perf_counter(), 0, dict[int, float]()
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:
        peak = max(peak, _memory(process) if watch_memory else 0)
        with contextlib.suppress(psutil.NoSuchProcess):
            used |= {item.pid: sum(item.cpu_times()[:2]) for item in (process, *process.children(recursive=True))}
        time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(time.perf_counter() - start, sum(used.values()), peak)


def costs(model: Model) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(model.name, "model.safetensors"), "numpy") as file:
        floats = 4 * sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    cost = model.export("int4.pte", watch_memory=True)
    figures = cost.seconds / 60, cost.cpu_seconds / 60, cost.peak_bytes / 1e9, cost.peak_bytes / floats
    print_table(["Minutes", "CPU minutes", "Peak, GB", "Times the float32 weights"], [f"{x:.2f}" for x in figures])


def against_plain(folder: Path) -> None:
    model = Model(f"HuggingFaceTB/SmolLM2-{SIZES[0]}-Instruct", folder / SIZES[0])
    ours, theirs = (
        model.export("grouped.pte").seconds,
        cost_of(__file__, model.name, model.folder / "plain.pte").seconds,
    )
    print(f"etx, verified: {ours:.0f} s. Plain ExecuTorch: {theirs:.0f} s. Ratio: {ours / theirs:.2f}.", flush=True)


def _plain_export(model_id: str, path: Path) -> None:
    """etx gives only the module with its cache. The table stays in float, and nothing is verified."""
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils import configs
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.utils import unwrap_tensor_subclass

    import etx
    from etx_plugin_hub import load_model

    model = load_model("hf", model_id, {"task": "text-generation"}, etx.Context(recipe="", options=etx.Options()))
    int4 = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32))
    quantize_(model.module, int4)
    unwrap_tensor_subclass(model.module)
    with torch.no_grad():
        shapes = model.dynamic_shapes | {"position": None}
        program = torch.export.export(model.module, model.example_inputs, dynamic_shapes=shapes)
        lowered = to_edge_transform_and_lower(
            program,
            partitioner=[XnnpackPartitioner()],
            compile_config=configs.get_xnnpack_edge_compile_config(),
            constant_methods=dict(model.constant_methods),
        )
        path.write_bytes(lowered.to_executorch(configs.get_xnnpack_executorch_backend_config()).buffer)


if __name__ == "__main__":
    _plain_export(sys.argv[1], Path(sys.argv[2]))
