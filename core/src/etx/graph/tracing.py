"""Insert into a graph the operators that a Python function calls, or the operators of another graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.graph.builder import Builder
from etx.graph.constants import Constants
from etx.graph.nodes import is_pure
from etx.graph.writes import may_change

_ORIGIN = ("nn_module_stack", "stack_trace")


def trace(add: Builder, constants: Constants, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Insert the operators that ``function`` calls, and return its result with a node in place of each tensor.

    The function receives a fake tensor for each node among the arguments. A tensor that it creates with
    ``torch.from_numpy`` becomes a constant.
    """
    nodes: dict[Node, None] = {}
    torch_compat.map_instances(Node, nodes.setdefault, (args, kwargs))
    returned: list[Any] = []

    def flat(*values: Any) -> list[Any]:
        given, named = torch_compat.map_instances(
            Node, dict(zip(nodes, values, strict=True)).__getitem__, (args, kwargs)
        )
        leaves, nesting = torch_compat.flatten(function(*given, **named))
        returned.append(nesting)
        return leaves

    module = torch_compat.traced(add._graph, flat, [node.meta["val"] for node in nodes])
    return torch_compat.unflatten(insert(add, constants, module, list(nodes)), returned[0])


def insert(add: Builder, constants: Constants, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Insert a copy of the module's graph, and return its results. Nodes keep their own module and source line."""
    copies: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            is_tensor = isinstance(value, torch.Tensor)
            copies[node] = constants.add("constant", value, is_weight=False) if is_tensor else add._attribute(value)
        elif node.target is torch.ops.aten.lift_fresh_copy.default and not may_change(node):
            copies[node] = copies[node.all_input_nodes[0]]
        elif node.op == "call_function" and node.target is not torch_compat.ASSERT_METADATA:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = new = add._unevaluated(node.target, args, kwargs)
            new.meta.update({key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta})
            new.meta.update({key: node.meta[key] for key in (*_ORIGIN, "custom") if node.meta.get(key)})
    results = torch.fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)
    return list(results) if isinstance(results, tuple | list) else [results]


def constant_value(node: Any, constants: Constants) -> Any:
    """Return the value of ``node`` if it is the same in every call, and otherwise None."""
    if not isinstance(node, Node):
        return node
    needed, waiting = {node}, [node]
    while waiting:
        if (item := waiting.pop()) not in constants:
            if item.op != "call_function" or not is_pure(item) or may_change(item):
                return None
            waiting += [source for source in item.all_input_nodes if source not in needed]
            needed.update(item.all_input_nodes)
    values: dict[Node, Any] = {}
    for item in sorted(needed):
        args, kwargs = torch.fx.map_arg((item.args, item.kwargs), values.__getitem__)
        values[item] = constants[item] if item in constants else item.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]


def replace_results(node: Node, results: Any) -> None:
    """Replace the uses of ``node`` with ``results``, which is one node, or one node for each result of ``node``."""
    if isinstance(results, Node):
        node.replace_all_uses_with(results, lambda user: user is not results)
    else:
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            item.graph.erase_node(item)
    if not node.users:
        node.graph.erase_node(node)
