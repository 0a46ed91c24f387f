"""Judge what lowering gave, and add Vela's estimates and the memory to reserve to the manifest."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

import etx
from etx_plugin_arm.compilers import memory
from etx_plugin_arm.compilers.compilation import compilations
from etx_plugin_arm.compilers.vela import Compiled, Memory
from etx_plugin_arm.targets import BACKENDS, Target

_HEAVY = ("aten.convolution.", "aten.linear.", "aten.addmm.", "aten.mm.", "aten.bmm.")
# These bytes of a VGF file's header are its major, minor and patch version.
_VGF_VERSION = slice(8, 11)


def describe(target: Target, programs: Mapping[str, ExportedProgram], context: etx.Context) -> dict[str, Any]:
    left = [entry for entry in context.fallback if "quantize_per_" not in entry["op"]]
    where = "the NPU" if target.kind == "ethos-u" else "the backend"
    modules = (module for program in programs.values() for module in get_lowered_backend_modules(program.graph_module))
    payloads = [module.processed_bytes for module in modules if module.backend_id == BACKENDS.get(target.kind)]
    if not payloads and target.kind != "cortex-m":
        reasons = "".join(f"\n{_refusal(entry)}" for entry in left[:3]) or " The model computes nothing."
        raise etx.ExportError(
            f"Nothing reached {where}: the whole model would run on the CPU.{reasons}",
            "Change those layers, or try a recipe for another target.",
            code="nothing-delegated",
        )
    for entry in left:
        if entry["op"].startswith(_HEAVY):
            context.warn(f"A layer is left to the CPU, in float. {_refusal(entry)}", code="arm/layer-on-cpu")
    partitions = _partitions(context)
    figures = _estimates(partitions, context, bool(left)) if partitions else {}
    if core := target.core_with(context.options):
        context.note(f"It is for the {core.title()} alone: on another core it can give wrong values, and no error.")
        figures["core"] = core
    if target.kind == "vgf":
        figures["vgf_version"] = _vgf_version(payloads, context)
    return figures


def _vgf_version(payloads: Sequence[bytes], context: etx.Context) -> str:
    """Return the version of the VGF format. A runtime refuses a file that is newer than its own VGF library."""
    version = max(tuple(payload[_VGF_VERSION]) for payload in payloads)
    text = ".".join(map(str, version))
    if version >= (0, 5) and importlib.metadata.version("executorch").startswith("1.5."):
        context.warn(
            f"The VGF has format {text}, which a runtime loads only if it is built with Arm's ML SDK 0.11 or later. "
            "ExecuTorch 1.5 builds with 0.10 by default. For that runtime, install ai-ml-sdk-model-converter==0.10.0.",
            code="arm/vgf-version",
        )
    return text


def _partitions(context: etx.Context) -> list[Compiled]:
    return [record.vela for record in compilations(context) if record.vela]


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
    if has_cpu_work:
        context.note("The estimates leave out the operators on the CPU.")
    figures = ("flags", "cycles", "sram_bytes", "flash_bytes")
    return {"estimates": estimates, "vela": [{key: getattr(item, key) for key in figures} for item in partitions]}


def describe_memory(target: Target, file_bytes: int, planned_bytes: int, context: etx.Context) -> dict[str, Any]:
    """What firmware must reserve, which is known once the program is serialized. The budget is held to it."""
    partitions = _partitions(context)
    if partitions:
        needed, estimates = memory.footprint(partitions, file_bytes, planned_bytes), {}
    elif target.kind == "cortex-m":  # The kernels' scratch buffers are planned too.
        needed = memory.Footprint(0, 0, planned_bytes, file_bytes, scratch_in="sram", file_in="flash")
        estimates = {"sram_bytes": planned_bytes, "flash_bytes": file_bytes}
    else:
        return {}
    if (budget := getattr(context.options, "sram_budget", None)) is not None:
        _check_budget(needed, budget, partitions, context)
    estimates |= {f"total_{area}_bytes": total for area in get_args(Memory) if (total := needed.total(area))}
    return {"estimates": estimates, "memory": dataclasses.asdict(needed)}


def _check_budget(needed: memory.Footprint, budget: int, partitions: Sequence[Compiled], context: etx.Context) -> None:
    elsewhere = "With memory_mode=Shared_Sram, the program file stays outside SRAM."
    if (total := needed.total("sram")) > budget:
        parts = ", ".join(f"{size} for the {part}" for part, size in needed.parts("sram").items())
        other = "choose a memory_mode with the arena in DRAM" if partitions else "use quantized_io"
        remedies = [f"Raise sram_budget, shrink the input or the widest layers, or {other}."]
        was_expected_to_fit = partitions and max(map(memory.expected_sram, partitions)) <= budget
        if was_expected_to_fit and getattr(context.options, "optimise", None) != "Size":
            remedies.insert(0, "Try optimise=Size: the rest of the program took more than Vela's search left for it.")
        if needed.file_in == "sram":
            remedies.append(elsewhere)
        raise etx.VerificationError(
            f"The model does not fit in an SRAM budget of {budget} bytes ({budget / 1024:.1f} KiB): "
            f"it needs {total} bytes ({total / 1024:.1f} KiB), which is {parts}.",
            " ".join(remedies),
            code="over-budget",
        )
    if needed.file_in == "sram":
        context.warn(
            f"This memory mode keeps the weights in SRAM, so {needed.file_bytes} bytes of sram_budget go to the "
            f"program file. {elsewhere}",
            code="arm/weights-in-sram",
        )
