"""What the manifest and the summary say about the level that ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

import etx
from etx_plugin_samsung import _compat


def preview(context: etx.Context) -> dict[str, Any]:
    context.note("This is a CPU preview of the accuracy, not a program for the NPU. That is samsung/enn-a8w8.")
    methods = context.state.get("samsung")
    if not methods:
        return {"preview": True}
    left: dict[str, list[str]] = defaultdict(list)
    for method in methods:
        for name, modules in method["fallback"].items():
            left[name] += modules
    delegated = [name for method in methods for name in method["delegated"]]
    partitions, total = sum(method["partitions"] for method in methods), len(delegated) + sum(map(len, left.values()))
    text = f"Forecast: ENN would take {len(delegated)} of {total} operators, in {partitions} partition"
    text += "" if partitions == 1 else "s"
    named = [f"{name.split('.')[-2]} (in {modules[0]})" for name, modules in left.items()]
    text += f"; on the CPU: {', '.join(named[:4])}{', ...' if len(named) > 4 else '.'}" if named else "."
    context.note(text + (" Its builders may refuse more." if _compat.HAS_PASS_MANAGER else ""))
    forecast = {
        "partitions": partitions,
        "delegated_ops": len(delegated),
        "operators": sorted(set(delegated)),
        "fallback": [
            {"op": name, "count": len(modules), "modules": list(dict.fromkeys(modules))}
            for name, modules in sorted(left.items())
        ],
    }
    return {"preview": True, "forecast": forecast}


def enn(programs: Mapping[str, ExportedProgram], context: etx.Context) -> dict[str, Any]:
    if not any(get_lowered_backend_modules(program.graph_module) for program in programs.values()):
        names = ", ".join(entry["op"] for entry in context.fallback[:4]) or "nothing"
        raise etx.ExportError(
            f"Nothing reached the NPU: the model has only {names}.",
            "Use operators that ENN takes, or a CPU recipe.",
            code="nothing-delegated",
        )
    context.note(f"Compiled for the {getattr(context.options, 'chipset', '')} chipset.")
    return {"preview": False}
