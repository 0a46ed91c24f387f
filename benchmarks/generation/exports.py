"""Whole exports, each in a process of its own: their time, and the most memory that they hold."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def _memory(process: psutil.Process) -> int:
    """Of it and its children. A page that they share counts once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total


def cost_of(*arguments: object, watch_memory: bool = False) -> Cost:
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    while process.poll() is None:
        peak = max(peak, _memory(process) if watch_memory else 0)
        time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(time.perf_counter() - start, peak)


def with_etx(model_id: str, path: Path, recipe: str, *flags: str, watch_memory: bool = False) -> Cost:
    # Weights that are only rounded are measured too, and lose more than the default allows.
    model = f"hf:{model_id}", "-M", "task=text-generation", "--max-kl", "1"
    return cost_of(
        "-m", "etx", "export", *model, "-r", recipe, "-o", path, "--no-cache", *flags, watch_memory=watch_memory
    )


def with_executorch(model_id: str, path: Path) -> Cost:
    return cost_of(__file__, model_id, path)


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
