"""Shape guards: what tracing assumed about sizes, which ExecuTorch never checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from etx import _compat
from etx.graph import programs
from etx.program.signature import Axis, TensorSpec


def suspect_sizes(program: ExportedProgram, inputs: Sequence[TensorSpec]) -> list[dict[str, int]]:
    """Sizes, as steps along the axes, that break a shape guard from tracing, such as that a length is even.

    Most guards concern only strides, so they are tested by verification and not refused.
    """
    axes, guards = {}, []
    for spec, node in zip(inputs, programs.user_inputs(program), strict=True):
        for axis, size in zip(spec.shape, node.meta["val"].shape, strict=True):
            if isinstance(axis, Axis):
                expression = _compat.size_expression(size)
                (symbol,) = expression.free_symbols
                first = (axis.min - int(expression.subs(symbol, 0))) // axis.step
                axes[symbol] = (axis, first, ((_compat.size_hint(size) or axis.max) - axis.min) // axis.step)
                guards = _compat.guards(size)
    traced = {symbol: first + step for symbol, (_, first, step) in axes.items()}
    found: list[dict[str, int]] = []
    for guard in dict.fromkeys(guards):
        if not guard.free_symbols <= set(axes):
            continue
        for symbol in sorted(guard.free_symbols, key=str):
            axis, first, at = axes[symbol]
            count = len(axis.sizes)
            # Near the example, then spread over the range. The bounds are tried anyway.
            near = [*range(at - 16, at + 17), *range(1, count, max(1, count // 256))]
            steps = sorted({step for step in near if 0 < step < count - 1}, key=lambda step: abs(step - at))
            false = next((step for step in steps if _is_false(guard, traced | {symbol: first + step})), None)
            if false is not None:
                probe = {other.name: step for other, _, step in axes.values()} | {axis.name: false}
                found += [probe] if probe not in found else []
    return found


def _is_false(guard: Any, values: Mapping[Any, int]) -> bool:
    import sympy

    try:
        return guard.xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}) == sympy.false
    except ZeroDivisionError:
        return True
