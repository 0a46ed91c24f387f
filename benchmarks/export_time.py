"""How long an export keeps its user waiting: against ``executorch.export``, from the cache, and by depth."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", 3))
DEPTHS = (10, 100)


def mobilenet() -> tuple[Any, tuple[Any, ...]]:
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v2()
    with torch.no_grad():  # Random weights, with the statistics that keep the signal alive through them.
        for layer in model.modules():
            layer.momentum = 1.0
        model(torch.randn(2, 3, 224, 224))
    return model.eval(), (torch.randn(1, 3, 224, 224),)


def with_executorch() -> None:
    from executorch.backends.xnnpack.recipes.xnnpack_recipe_types import XNNPackRecipeType
    from executorch.export import ExportRecipe, export

    model, example = mobilenet()
    export(model, [example], ExportRecipe.get_recipe(XNNPackRecipeType.PT2E_INT8_STATIC_PER_CHANNEL)).save_to_pte(
        "theirs"
    )


def whole_processes(commands: Mapping[str, list[str]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            variables = os.environ | {"ETX_CACHE_DIR": folder}
            for name, arguments in commands.items():
                start = time.perf_counter()
                subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=folder, env=variables)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def by_depth(blocks: int) -> float:
    import torch
    from torch import nn

    import etx

    layers = [layer for _ in range(blocks) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    start = time.perf_counter()
    etx.export(
        nn.Sequential(*layers).eval(),
        (x := torch.randn(1, 8, 8, 8),),
        "xnnpack/int8-static",
        calibration=[(x,)],
        verify=False,
    )
    return time.perf_counter() - start


def main() -> None:
    export = ["-m", "etx", "export", "-r", "xnnpack/int8-static", "-o", "ours.pte"]
    cold = [*export, f"{os.path.abspath(__file__)}:mobilenet", "--no-cache"]
    found = whole_processes(
        {
            "executorch.export": [os.path.abspath(__file__), "executorch"],
            "--no-verify": [*cold, "--no-verify"],
            "verified": [*cold, "--min-sqnr", "-100", "--min-agreement", "0"],
        }
    )
    for name, seconds in found.items():
        print(f"MobileNetV2 int8, {name}: {seconds:.1f} s, {found['executorch.export'] / seconds:.2f} times as fast")
    first, again = whole_processes({name: [*export, "demo:digits"] for name in ("first", "again")}).values()
    print(f"demo:digits: {first:.1f} s, and {again:.2f} s from the cache, {first / again:.0f} times as fast")
    by_depth(1)  # The imports.
    shallow, deep = (statistics.median(by_depth(blocks) for _ in range(ROUNDS)) for blocks in DEPTHS)
    print(f"{DEPTHS[0]} blocks: {shallow:.1f} s; {DEPTHS[1]} blocks: {deep:.1f} s, {deep / shallow:.1f} times as long")


if __name__ == "__main__":
    with_executorch() if sys.argv[1:] == ["executorch"] else main()
