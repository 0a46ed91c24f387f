"""Judge what lowering gave, and add Vela's estimates to the manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

import etx
from etx_plugin_arm.compilers.compilation import compilations
from etx_plugin_arm.compilers.vela import Compiled
from etx_plugin_arm.targets import Target

_HEAVY = ("aten.convolution.", "aten.linear.", "aten.addmm.", "aten.mm.", "aten.bmm.")


def describe(target: Target, programs: Mapping[str, ExportedProgram], context: etx.Context) -> dict[str, Any]:
    left = [entry for entry in context.fallback if not entry["op"].startswith("quantized_decomposed.")]
    where = "the NPU" if target.kind == "ethos-u" else "the backend"
    if not any(get_lowered_backend_modules(program.graph_module) for program in programs.values()):
        reasons = "".join(f"\n{_refusal(entry)}" for entry in left[:3]) or " The model computes nothing."
        raise etx.ExportError(
            f"Nothing reached {where}: the whole model would run on the CPU.{reasons}",
            "Change those layers, or try a recipe for another target.",
            code="nothing-delegated",
        )
    for entry in left:
        if entry["op"].startswith(_HEAVY):
            context.warn(f"A layer is left to the CPU, in float. {_refusal(entry)}", code="arm/layer-on-cpu")
    partitions = [record.vela for record in compilations(context) if record.vela]
    return _estimates(partitions, context, bool(left)) if partitions else {}


def _refusal(entry: Mapping[str, Any]) -> str:
    return f"{entry['op']} in {', '.join(entry['modules'][:3])}: {entry['reason']}."


def _estimates(partitions: Sequence[Compiled], context: etx.Context, has_cpu_work: bool) -> dict[str, Any]:
    """Partitions run one after another, so their cycles and weights add up, and they share one arena."""
    estimates = {
        "cycles": sum(partition.cycles for partition in partitions),
        "sram_bytes": max(partition.sram_bytes for partition in partitions),
        "flash_bytes": sum(partition.flash_bytes for partition in partitions),
    }
    if dram := max(partition.dram_bytes for partition in partitions):
        estimates["dram_bytes"] = dram
    budget = getattr(context.options, "sram_budget", None)
    if budget is not None and (needed := estimates["sram_bytes"]) > budget:
        raise etx.VerificationError(
            f"The model does not fit in an SRAM budget of {budget} bytes ({budget / 1024:.1f} KiB): "
            f"the smallest size that Vela reached is {needed} bytes ({needed / 1024:.1f} KiB).",
            "Raise sram_budget, shrink the input or the widest layers, or choose a memory_mode with the arena in DRAM.",
            code="over-budget",
        )
    if budget is not None and any(partition.weights_in_sram for partition in partitions):
        context.warn(
            f"This memory mode also keeps {estimates['flash_bytes']} bytes of weights in SRAM, beside sram_budget. "
            "With memory_mode=Shared_Sram they stay outside it.",
            code="arm/weights-in-sram",
        )
    if has_cpu_work:
        context.note("The estimates leave out the operators on the CPU.")
    figures = ("flags", "cycles", "sram_bytes", "flash_bytes")
    return {"estimates": estimates, "vela": [{key: getattr(item, key) for key in figures} for item in partitions]}
