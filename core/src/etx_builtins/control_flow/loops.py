"""Express loops in the forms that a program can hold: a ``scan``, or one copy of the body for each step.

These functions are traced. ExecuTorch has no ``while_loop``, so such a loop always runs up to its bound, and leaves its
state unchanged once the condition is false.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter

from etx._compat import torch_compat
from etx.graph.builder import marking
from etx_builtins.control_flow.bounds import Bound
from etx_builtins.control_flow.outline import OURS

Body = Callable[..., Sequence[Any]]


def as_function(module: GraphModule) -> Body:
    """Return a function that interprets the body, so that its traced nodes keep their modules and source lines."""
    return lambda *inputs: torch_compat.flatten(Interpreter(module).run(*inputs))[0]


def unroll(body: Body, state: Sequence[Any], sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> list[Any]:
    """Compute a ``scan`` by calling the body once for each step."""
    steps, count = [], len(state)
    for step in range(int(sequences[0].shape[0])):
        results = body(*state, *(x[step] for x in sequences), *others)
        state = results[:count]
        steps.append(results[count:])
    return [*state, *map(torch.stack, zip(*steps, strict=True))]


def select_results(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[torch.Tensor]:
    """Compute a ``cond`` by running both sides and selecting the results with ``torch.where``."""
    pairs = zip(if_true(*operands), if_false(*operands), strict=True)
    return [torch.where(as_tensor(predicate).reshape(()).bool(), *pair) for pair in pairs]


def map_as_scan(body: Body, sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> list[Any]:
    """Compute a ``map`` as a ``scan`` without state."""
    return list(torch_compat.SCAN(body, [], list(sequences), tuple(others)))


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    return torch.scalar_tensor(value, dtype=torch.bool if isinstance(value, bool | torch.SymBool) else torch.int64)


def while_as_scan(
    condition: Body, body: Body, state: Sequence[Any], others: Sequence[Any], bound: Bound, unrolls: bool
) -> list[Any]:
    """Compute a ``while_loop`` as a ``scan`` of ``bound.steps`` steps."""
    is_number = [not isinstance(item, torch.Tensor) for item in state]
    count = len(state)

    def as_traced(values: Sequence[Any]) -> list[Any]:
        return [x.item() if index < count and is_number[index] else x for index, x in enumerate(values)]

    def advance(*values: Any) -> list[torch.Tensor]:
        return list(map(as_tensor, body(*as_traced(values))))

    def stay(*values: Any) -> list[torch.Tensor]:
        return [value.clone() for value in values[:count]]

    def step(*values: Any) -> list[torch.Tensor]:
        values = (*values[:count], *values[count + 1 :])
        if bound.is_exact:
            return advance(*values)
        goes_on = as_tensor(condition(*as_traced(values))[0])
        if unrolls:
            return select_results(goes_on, advance, stay, values)
        with marking(OURS):
            return list(torch_compat.COND(goes_on, advance, stay, values))

    results = list(map(as_tensor, state))
    if steps := bound.steps:
        results = list(torch_compat.SCAN(step, results, [torch.zeros(steps, dtype=torch.bool)], tuple(others)))
    # If the loop has not finished, this indexes past the end, so the call fails instead of returning a wrong result.
    if bound.reads_sizes:
        place = as_tensor(condition(*as_traced([*results, *others]))[0]).long().reshape(1)
        results = [result[None].index_select(0, place)[0] for result in results]
    return as_traced(results)
