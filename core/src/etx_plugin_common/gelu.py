"""``common/gelu``: replace a GELU that is written out as a formula with one operator.

Few backends take its ``erf`` or its cube, and the intermediate results lose much precision in int8. A formula is
recognized by its values, not by how it is written.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.nn.functional import gelu

from etx.graph import (
    Builder,
    Constants,
    Editor,
    is_tensor,
    make_pass,
)

aten = torch.ops.aten
# All these operators are smooth, so a formula that equals GELU on a dense grid also equals it between the points.
_CURVES = (aten.erf.default, aten.tanh.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar)
_MOST_STEPS = 14


@make_pass
def run(editor: Editor) -> None:
    graph, constants = editor.graph, editor.constants
    if not any(graph.find_nodes(op="call_function", target=curve) for curve in _CURVES):
        return
    for node in list(graph.nodes):
        if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not node.users or not is_tensor(node):
            continue
        steps, sources = list[Node](), {node}
        # Walk back through the formula, and test it at each point where it has a single input.
        while len(steps) < _MOST_STEPS and sources and (step := max(sources)).target in (*_CURVES, *_ARITHMETIC):
            steps.append(step)
            sources = {source for source in (*sources, *step.all_input_nodes) if not _is_scalar(source, constants)}
            sources.discard(step)
            if len(sources) == 1 and any(other.target in _CURVES for other in steps):
                x = next(iter(sources))
                if form := _matching_approximation(x, steps, constants):
                    editor.replace(node, Builder(node, prefer_float=True)(aten.gelu.default, x, approximate=form))
                    break


def _is_scalar(node: Node, constants: Constants) -> bool:
    return node in constants and constants[node].numel() == 1 and constants[node].dim() <= 1


def _matching_approximation(x: Node, steps: list[Node], constants: Constants) -> str | None:
    """Return the ``approximate`` argument of the GELU that ``steps`` compute from ``x``, or None if there is none."""
    if not is_tensor(x) or not x.meta["val"].dim() or any(n.meta["val"].dtype != torch.float32 for n in (x, *steps)):
        return None
    far = torch.logspace(1, 6, 50, dtype=torch.float64)
    grid = torch.cat([torch.linspace(-10, 10, 2001, dtype=torch.float64), far, -far])
    values: dict[Node, Any] = {x: grid}
    for step in reversed(steps):
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), lambda n: values[n] if n in values else constants[n])
        values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
    # The two forms differ by 5e-4. The tolerance lets constants be rounded to five digits.
    matches = (f for f in ("none", "tanh") if torch.allclose(values[steps[0]], gelu(grid, approximate=f), 1e-6, 5e-6))
    return next(matches, None)
