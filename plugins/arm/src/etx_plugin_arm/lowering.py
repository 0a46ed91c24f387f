"""This module runs our passes inside Arm's lowering, and records what the compilers were given and reported."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import etx
from etx_plugin_arm import _compat
from etx_plugin_arm.compilers import budget, tools, vela
from etx_plugin_arm.compilers.compilation import Compilation, compilations
from etx_plugin_arm.targets import Target


@contextlib.contextmanager
def scope(target: Target, options: Any, context: etx.Context) -> Iterator[None]:
    records = compilations(context)

    def record(tosa: bytes, payload: bytes, compiled: vela.Compiled | None = None) -> None:
        records.append(Compilation(hashlib.sha256(payload).hexdigest(), tosa, compiled))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_compat.passes_inserted(etx.run_delegate_passes, context.passes))
        if target.kind == "ethos-u":
            stack.enter_context(_compat.vela_replaced(functools.partial(_with_vela, options, record)))
        if target.kind == "vgf":
            stack.enter_context(_compat.converter_at(tools.converter()))
            stack.enter_context(_compat.converter_observed(record))
        yield


def _with_vela(options: Any, record: Callable[..., None], tosa: bytes) -> Any:
    ini = vela.configuration(options.config_ini)
    fixed = [
        f"--accelerator-config={options.family}-{options.macs}",
        f"--system-config={options.system_config}",
        f"--memory-mode={options.memory_mode}",
        *options.extra_flags,
    ]
    compiled = budget.search(
        lambda flags: vela.compile_tosa(tosa, ini, [*fixed, *flags]), options.optimise, options.sram_budget
    )
    result = _compat.packed_for_the_runtime(compiled.npz)
    record(tosa, result.processed_bytes, compiled)
    return result
