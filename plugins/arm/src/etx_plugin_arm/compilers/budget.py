"""Search Vela's settings for the fewest cycles that fit in a budget of SRAM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from etx_plugin_arm.compilers.vela import Compiled

_BISECTIONS = 5


def search(compile_with: Callable[[Sequence[str]], Compiled], optimise: str | None, budget: int | None) -> Compiled:
    """The fastest result that fits, else the smallest. Vela ignores an arena size that it cannot meet."""
    tried = [compile_with([f"--optimise={optimise or 'Performance'}"])]
    if budget is None:
        return tried[0]
    if optimise is None:
        tried.append(compile_with(["--optimise=Size"]))
    if optimise != "Size" and tried[0].sram_bytes > budget:
        low, high, arena = 0, budget, budget
        for _ in range(1 + _BISECTIONS):
            tried.append(compile_with(["--optimise=Performance", f"--arena-cache-size={arena}"]))
            low, high = (arena, high) if tried[-1].sram_bytes <= budget else (low, arena)
            if low == budget:
                break
            arena = (low + high) // 2
    fitting = [result for result in tried if result.sram_bytes <= budget]
    if fitting:
        return min(fitting, key=lambda result: (result.cycles, result.sram_bytes))
    return min(tried, key=lambda result: result.sram_bytes)
