"""Search Vela's settings for the fewest cycles that fit in a budget of SRAM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from etx_plugin_arm.compilers.memory import expected_sram
from etx_plugin_arm.compilers.vela import Compiled

_BISECTIONS = 5


def search(compile_with: Callable[[Sequence[str]], Compiled], optimise: str | None, budget: int | None) -> Compiled:
    """The fastest result that leaves room for the rest of the program, else the smallest.

    Vela ignores an arena size that it cannot meet.
    """
    tried = [compile_with([f"--optimise={optimise or 'Performance'}"])]
    if budget is None:
        return tried[0]
    if optimise is None:
        tried.append(compile_with(["--optimise=Size"]))
    if optimise != "Size" and expected_sram(tried[0]) > budget:
        # With no room left, the smallest arena may still fit once the real sizes are known.
        room = max(budget - (expected_sram(tried[0]) - tried[0].sram_bytes), 1)
        low, high, arena = 0, room, room
        for _ in range(1 + _BISECTIONS):
            tried.append(compile_with(["--optimise=Performance", f"--arena-cache-size={arena}"]))
            low, high = (arena, high) if expected_sram(tried[-1]) <= budget else (low, arena)
            arena = (low + high) // 2
            if arena == low:
                break
    fitting = [result for result in tried if expected_sram(result) <= budget]
    if fitting:
        return min(fitting, key=lambda result: (result.cycles, result.sram_bytes))
    return min(tried, key=expected_sram)
