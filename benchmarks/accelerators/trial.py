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


def samples(entry: zoo.Entry, is_many: bool) -> tuple[Samples, Samples]:
    """Return the samples that every tool may calibrate on, and then those that no tool sees.

    In float16 a few samples have most of the error, and how much is chance. So a runner that is fast gets many.
    """
    if entry.kind in ("embedding", "text"):
        reviews = [tuple(map(torch.as_tensor, sample)) for sample in data.reviews(entry)]
        others = [*reviews[1::3], *reviews[2::3]] if is_many else []
        return reviews[::3][:24], reviews[::3][24:] + others
    calibration, crops = ([torch.as_tensor(x) for (x,) in part] for part in data.photographs(entry))
    if is_many:
        crops = [x.rot90(turns, (2, 3)) for crop in crops for x in (crop, crop.flip(3)) for turns in range(4)]
    return [(x,) for x in calibration], [(x.contiguous(),) for x in crops]


def standard_error(signal: torch.Tensor, noise: torch.Tensor) -> float:
    """Return that of the SQNR in dB, by the bootstrap. The arguments have each sample's energy."""
    picks = torch.randint(len(signal), (1000, len(signal)), generator=torch.Generator().manual_seed(0))
    return float((10 * (signal[picks].sum(1) / noise[picks].sum(1)).log10()).std())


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
    entry, is_many = zoo.MODELS[model], recipe.startswith("coreml/")
    module, (calibration, held_out) = zoo.load(entry), samples(entry, is_many)
    with torch.no_grad():
        expected = torch.cat([module(*sample) for sample in held_out]).double()
    buffer, summary, times = export(tool, recipe, module, calibration)
    run = runner_for({"recipe": recipe, "options": {}, "backends": [], "operators": []}).load(buffer, "forward")
    actual = torch.cat([torch.as_tensor(run(list(sample))[0]).clone() for sample in held_out]).double()
    left, signal, noise = summary["fallback"], expected.square().sum(1), (actual - expected).square().sum(1)
    return {
        "sqnr_db": etx.decibels(float(signal.sum()), float(noise.sum())),
        **({"standard_error_db": standard_error(signal, noise)} if is_many else {}),
        # With so few logits, one or two samples near the decision have most of the noise.
        **({"mean_db": float(10 * (signal / noise).log10().mean())} if is_many and entry.kind == "text" else {}),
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
