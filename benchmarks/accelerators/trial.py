"""Export one model with one tool, run the saved bytes on held-out samples, and print the figures as JSON.

The module ``BACKEND_peers`` has ``export(tool, recipe, module, calibration)``. That returns the program's bytes and
its lowered ``ExportedProgram``. Every tool's bytes run on the runner of etx's recipe.
"""

import dataclasses
import importlib
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import psutil
import torch

import etx
from etx.job.request import Request
from etx.pipeline.start import start as start_export
from etx.runtime.runners import runner_for
from etx.steps.lower import delegation

sys.path.append(str(Path(__file__).parents[1] / "speed"))
import data
import zoo

_PRODUCTS = {"convolution", "conv2d", "linear", "addmm", "mm", "bmm", "matmul", "scaled_dot_product_attention"}
# Qualcomm's simulator takes up to a minute for each call of a model with more weights, so etx verifies on two samples.
_LARGE = 80_000_000
Samples = list[tuple[torch.Tensor, ...]]


def samples(entry: zoo.Entry) -> tuple[Samples, Samples]:
    """Return the samples that every tool may calibrate on, and then those that no tool sees."""
    if entry.kind in ("embedding", "text"):
        sentences = data.sentences(entry)[1]
        parts = sentences[:24], sentences[24:]
    else:
        parts = data.photographs(entry)
    calibration, held_out = ([tuple(map(torch.as_tensor, sample)) for sample in part] for part in parts)
    return calibration, held_out


def processor_seconds() -> float:
    """Return the processor time of this process and all that it has started."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family)


def export(tool: str, recipe: str, module: Any, calibration: Samples) -> tuple[bytes, dict[str, Any], dict[str, float]]:
    """Return the program, the manifest's ``delegation`` and the times. Each includes importing the backend."""
    start = processor_seconds()
    if tool != "etx":
        peers = importlib.import_module(f"{recipe.partition('/')[0]}_peers")
        buffer, lowered = peers.export(tool, recipe, module, calibration)
        summary = delegation.summarize([lowered], delegation.Reasons(has_partitioners=True))
        return bytes(buffer), summary, {"seconds": processor_seconds() - start}
    times, verifying = dict[str, float](), list[float]()

    def progress(step: str) -> None:
        """The time of each verification is taken off, but not that of lowering again to mend a program."""
        now = processor_seconds()
        if verifying:
            times["verification"] = times.get("verification", 0) + now - verifying.pop()
        if step.startswith("Verifying"):
            verifying.append(now)

    request = Request(model=module, example_inputs=calibration[0], recipe=recipe, calibration=calibration)
    if recipe.startswith("qualcomm/") and sum(item.numel() for item in module.parameters()) > _LARGE:
        request = dataclasses.replace(request, evaluation=calibration[:2])
    result = start_export(request, etx.Context(), progress)
    progress("")
    total = processor_seconds() - start
    return (
        result.buffer,
        result.manifest["delegation"],
        {"seconds": total - times["verification"], "verified_seconds": total},
    )


def figures(model: str, recipe: str, tool: str) -> dict[str, Any]:
    entry = zoo.MODELS[model]
    module, (calibration, held_out) = zoo.load(entry), samples(entry)
    with torch.no_grad():
        expected = torch.cat([module(*sample) for sample in held_out]).double()
    buffer, summary, times = export(tool, recipe, module, calibration)
    run = runner_for({"recipe": recipe, "options": {}, "backends": [], "operators": []}).load(buffer, "forward")
    actual = torch.cat([torch.as_tensor(run(list(sample))[0]).clone() for sample in held_out]).double()
    left = summary["fallback"]
    return {
        "sqnr_db": etx.decibels(float(expected.square().sum()), float((actual - expected).square().sum())),
        "delegated": summary["delegated_ops"] / (summary["delegated_ops"] + sum(item["count"] for item in left)),
        "partitions": summary["partitions"],
        "products_on_cpu": sum(item["count"] for item in left if item["op"].split(".")[1] in _PRODUCTS),
        "bytes": len(buffer),
        **times,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    try:
        found = figures(*sys.argv[1].split(":"))
    except Exception as error:
        traceback.print_exc()
        found = {"failure": type(error).__name__}
    print(f"\n{json.dumps(found)}", flush=True)
