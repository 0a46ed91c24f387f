"""``--for firmware`` writes C headers for a microcontroller."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import etx
from etx_plugin_deploy import _compat, cache, dtypes
from etx_plugin_deploy.bundle import description, folder, names
from etx_plugin_deploy.bundle.description import Description, Stored, section
from etx_plugin_deploy.bundle.rendering import render

# A compiler needs gigabytes for an array of this size.
MOST_BYTES = 32_000_000
_TYPES = [name for name, entry in dtypes.BY_NAME.items() if entry.c and "float16" not in name]
# The runtime has these itself, whatever is selected.
_BUILT_IN = ("executorch_prim::", "aten::sym_size.", "aten::sym_numel", "aten::_local_scalar_dense")
_TRANSPOSED_CONVOLUTION = "cortex_m::quantized_transpose_conv2d"
_DSP, _HELIUM = "defined(__ARM_FEATURE_DSP) && !defined(__ARM_FEATURE_MVE)", "defined(__ARM_FEATURE_MVE)"
# What a compiler defines for each core. CMSIS-NN chooses its kernels by the same macros.
_CORES = {
    **dict.fromkeys(["cortex-m4", "cortex-m7"], f"defined(__ARM_ARCH_7EM__) && {_DSP}"),
    "cortex-m33": f"defined(__ARM_ARCH_8M_MAIN__) && {_DSP}",
    **dict.fromkeys(["cortex-m55", "cortex-m85"], _HELIUM),
}


def check(result: etx.ExportResult) -> None:
    if len(result.buffer) > MOST_BYTES:
        raise etx.UsageError(
            f"The program has {len(result.buffer):,} bytes, and a header takes at most {MOST_BYTES:,}.",
            "Quantize it, or use --for cpp.",
            code="over-limit",
        )
    if (core := description.core_of(result.manifest)) and core not in _CORES:
        raise etx.UsageError(
            f"The program is tied to the core {core!r}, which the headers could not check for.",
            "Bundle it with the release of etx that exported it.",
            code="deploy/cannot-bundle",
        )
    description.check_types(result, _TYPES, "C")


def files(model: Description, progress: cache.Progress) -> folder.Files:
    progress("Writing the headers")
    for delegate in model.delegates:
        where = f"Its sources are in {delegate.folder}" if delegate.units else "Its plugin gives no sources"
        description.warn(
            f"The headers do not link {delegate.backend}, so your firmware's build must. {where}.",
            code="deploy/delegate-not-linked",
        )
    plans = {plan.name: plan for plan in _compat.execution_plans(model.result.buffer)}
    operators = [name for name in model.manifest["operators"] if not name.startswith(_BUILT_IN)]
    values = {
        "model": model,
        "prefix": model.identifier,
        "PREFIX": model.identifier.upper(),
        # The first entry is reserved, and is no buffer.
        "planned": {method.name: plans[method.name].non_const_buffer_sizes[1:] for method in model.methods},
        "records": {method.name: _records_bytes(plans[method.name]) for method in model.methods},
        "figures": _backend_bytes(model.manifest),
        "operators": operators,
        "core": (core := description.core_of(model.manifest)),
        "is_that_core": _CORES.get(core),
        "has_transposed_convolution": any(name.startswith(_TRANSPOSED_CONVOLUTION) for name in operators),
        "types": {name: dtypes.BY_NAME[name] for name in _TYPES},
        "program_lines": _lines(map(str, model.result.buffer), 24),
        "lines_of": lambda stored: _lines(_literals(stored), 8),
        "product": math.prod,
    }
    headers = {"model.h": "_model", "program.h": "_program", **({"self_test.h": "_self_test"} if model.answers else {})}
    return {
        **model.program_files(),
        **model.delegate_sources(),
        **{f"{model.identifier}{suffix}.h": render(f"firmware/{name}", **values) for name, suffix in headers.items()},
        "operators.txt": ",".join(operators) + "\n",
        "README.md": render("firmware/README.md", **values),
    }


def next_step(destination: Path) -> str:
    return f"{destination / 'README.md'} says what to reserve and to link."


def _records_bytes(plan: Any) -> int:
    """Return an upper bound on the memory for a method's values, instructions and partitions, with 64-bit pointers."""
    values = [value.val for value in plan.values]
    size = 1024 + 32 * len(values) + 2048 * len(plan.delegates)
    size += sum(128 + 16 * len(value.sizes) for value in values if hasattr(value, "sizes"))
    size += sum(96 + 32 * len(value.items) for value in values if hasattr(value, "items"))
    steps = [step.instr_args for chain in plan.chains for step in chain.instructions]
    return size + sum(48 + 48 * len(getattr(step, "args", ())) for step in steps)


def _backend_bytes(manifest: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes that the backend tells firmware to reserve, and the backend's totals."""
    totals = {key: value for key, value in section(manifest, "estimates").items() if key.startswith("total_")}
    found = {**section(section(manifest, "backend"), "memory"), **totals}
    return {
        names.snake(key, "size").upper(): n for key, n in found.items() if key.endswith("_bytes") and isinstance(n, int)
    }


def _literals(stored: Stored) -> Iterable[str]:
    suffix = "f" * (stored.spec.dtype == "float32")
    for value in stored.value.flatten().tolist():
        if not isinstance(value, float):
            yield "INT64_MIN" if value == -(2**63) else f"{value:d}{'u' * (value >= 2**63)}"
        elif math.isfinite(value):
            yield f"{value:.{8 if suffix else 16}e}{suffix}"
        else:
            # Not every toolchain for a microcontroller has <math.h>.
            yield '__builtin_nanf("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inff()"


def _lines(items: Iterable[str], width: int) -> str:
    """Return the items as lines of a C array. An empty list becomes one 0, because C has no empty array."""
    rest = iter(items)
    return "\n".join(f"  {','.join(line)}," for line in iter(lambda: list(itertools.islice(rest, width)), [])) or "  0"
