"""MiniLM in float32 at 128 tokens, on one thread: etx's program against that of ExecuTorch's own recipe."""

from __future__ import annotations

import runpy
import statistics
import time
from pathlib import Path

from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
from executorch.export import ExportRecipe, export
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

import etx

ROUNDS = 100


def main() -> None:
    model = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "minilm.py"))["model"]()
    inputs = tuple(model.example_inputs.values())
    buffers = {
        "ExecuTorch": export(model.module, [inputs], ExportRecipe.get_recipe(XNNPackRecipeType.FP32)).get_pte_buffer(),
        "etx": etx.export(model, recipe="xnnpack/fp32").buffer,
    }
    _unsafe_reset_threadpool(1)
    programs = {name: Runtime.get().load_program(buffer) for name, buffer in buffers.items()}
    methods = {name: program.load_method("forward") for name, program in programs.items()}
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(ROUNDS):  # Interleaved, so that a noisy moment costs both alike.
        for name, method in methods.items():
            start = time.perf_counter()
            method.execute(inputs)
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(found) * 1000 for name, found in times.items()}
    for name, median in medians.items():
        print(f"{name:12}{median:6.1f} ms")
    print(f"etx is {medians['ExecuTorch'] / medians['etx']:.2f} times as fast")


if __name__ == "__main__":
    main()
