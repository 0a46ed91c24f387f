"""Find how many steps a ``while_loop`` can take, by running its counters, which do not depend on the inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx import limits
from etx._compat import torch_compat
from etx.errors import ExportError
from etx.graph import source_lines
from etx.graph.constants import Constants
from etx.graph.nodes import op_name, short_name
from etx.graph.tracing import constant_value
from etx_builtins.control_flow.outline import body_of

_AND_OPERATORS = ("__and__", "bitwise_and", "logical_and", "and")
# ``min`` or ``max``: the function that picks one end of a dynamic size's range.
End = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Bound:
    """The largest number of steps of a loop. If ``is_exact`` is set, the loop always takes that many.

    ``reads_sizes`` means that the loop reads dynamic sizes. Only the two ends of their ranges were tried, so a size in
    between might take more steps.
    """

    steps: int
    is_exact: bool
    reads_sizes: bool = False


def bound_of(node: Node, constants: Constants) -> Bound:
    """Return the bound of the ``while_loop`` at ``node``, or raise an error if it has none."""
    condition, body = body_of(node, 0), body_of(node, 1)
    terms = _terms(torch_compat.flatten(condition.graph.output_node().args[0])[0][0])
    found = [_count_steps(node, constants, condition, body, terms, end) for end in (min, max)]
    values = [item.meta.get("val") for item in (*node.all_input_nodes, *condition.graph.nodes, *body.graph.nodes)]
    reads_sizes = any(isinstance(value, torch.SymInt) and not torch_compat.depends_on_values(value) for value in values)
    return Bound(max(bound.steps for bound in found), found[0].is_exact and not reads_sizes, reads_sizes)


def _count_steps(
    node: Node, constants: Constants, condition: GraphModule, body: GraphModule, terms: list[Any], end: End
) -> Bound:
    """Run the loop's counters until a term of the condition is false, with dynamic sizes at one ``end``."""
    state, others = ([_initial_value(item, constants, end) for item in items] for items in list[Any](node.args[2:]))
    results = torch_compat.flatten(body.graph.output_node().args[0])[0]
    # A value that is computed from an unknown value is not a counter either.
    for _ in state:
        new = _run(body, results, state + others, end)
        state = [None if after is None else before for before, after in zip(state, new, strict=True)]
    for step in range(limits.LOOP_STEPS.most + 1):
        known = [value for value in _run(condition, terms, state + others, end) if value is not None]
        if not all(known):
            return Bound(step, len(known) == len(terms))
        new = _run(body, results, state + others, end)
        new = [None if before is None else after for before, after in zip(state, new, strict=True)]
        if not known or all(before is None or before == after for before, after in zip(state, new, strict=True)):
            raise ExportError(
                f"A while_loop has no bound on its steps, and a program needs one ({source_lines.quoted(node)}).",
                "Count the steps in its state, from torch.tensor(0), and end its condition with `& (step < 100)`.",
                code="unbounded-loop",
            )
        state = new
    raise limits.LOOP_STEPS.error(f"The while_loop at {source_lines.quoted(node)},")


def _initial_value(item: Any, constants: Constants, end: End) -> Any:
    """Return the initial value of an operand if it is a known scalar, and None otherwise."""
    value = item.meta["val"] if isinstance(item, Node) else item
    if isinstance(value, torch.SymInt):
        return _size(value, end)
    is_scalar = not isinstance(value, torch.Tensor) or all(isinstance(size, int) and size == 1 for size in value.shape)
    return constant_value(item, constants) if is_scalar else None


def _size(size: Any, end: End) -> int | None:
    ends = torch_compat.size_range(size)
    return None if ends[1] is None else end(ends)


def _terms(node: Any) -> list[Any]:
    """Split a condition into the terms that it joins with ``and``."""
    if isinstance(node, Node) and short_name(node).strip("_") in (name.strip("_") for name in _AND_OPERATORS):
        return [term for operand in node.args for term in _terms(operand)]
    return [node]


def _run(module: GraphModule, results: Sequence[Any], inputs: Sequence[Any], end: End) -> list[Any]:
    """Evaluate ``results`` as far as the inputs allow. None stands for a value that is not known."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if op_name(node) == "aten.sym_size.int":
            values[node] = _size(node.meta["val"], end)
        elif node.op == "call_function" and all(values.get(source) is not None for source in node.all_input_nodes):
            if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()) and node.users:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
    return [values.get(item) if isinstance(item, Node) else item for item in results]
