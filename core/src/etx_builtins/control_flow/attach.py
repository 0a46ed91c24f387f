"""Put lowered bodies into their lowered program, as the ``cond`` or ``scan`` that ExecuTorch turns into jumps."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etx._compat import executorch_compat, torch_compat
from etx.errors import ExportError
from etx.graph import programs, source_lines
from etx.graph.builder import Builder
from etx.graph.constants import Constants
from etx.graph.control_flow import Site, split_scan_inputs
from etx.graph.nodes import is_tensor, same_size, shape
from etx.graph.tracing import replace_results
from etx_builtins.workarounds.cpu_kernels import owner_of

# For each dimension of a tensor, the node that computes its size, or None if the size is static.
Sizes = list[Node | None]


def attach(program: ExportedProgram, node: Node, site: Site, bodies: Sequence[ExportedProgram]) -> None:
    """Replace ``node``, the call that stood for the bodies, with a ``cond`` or a ``scan`` of them.

    The constants that a body still uses move into ``program``, and are passed to the body as operands.
    """
    constants = Constants(program)
    own = [Constants(body) for body in bodies]
    lifted = {old: constants.add(old.name, value) for found in own for old, value in found.items() if old.users}
    results = (_insert_cond if site.kind == "cond" else _insert_scan)(node, site, bodies, lifted)
    replace_results(node, results)
    programs.repair(program)


def _edge(name: str, overload: str = "default") -> Any:
    return executorch_compat.edge_operator("aten", name, overload)


def _insert_cond(node: Node, site: Site, bodies: Sequence[ExportedProgram], lifted: dict[Node, Node]) -> list[Node]:
    add, (predicate, *operands) = Builder(node), list[Any](node.args)[1]
    branches = []
    for body in bodies:
        graph, inputs = _empty_graph([item.meta["val"] for item in (*operands, *lifted.values())])
        results = _copy_into(
            graph, body, inputs[: len(operands)], dict(zip(lifted, inputs[len(operands) :], strict=True))
        )
        branches.append(add._attribute(_finish_body(graph, body, results)))
    call = add._unevaluated(torch_compat.COND, (predicate, *branches, [*operands, *lifted.values()]), {})
    call.meta["val"] = node.meta["val"]
    # The results stay in the branch's memory, which the next branch or loop reuses, so they are copied out.
    results = [add(operator.getitem, call, index) for index in range(len(node.meta["val"]))]
    return [add(_edge("copy"), result, result) for result in results]


def _insert_scan(node: Node, site: Site, bodies: Sequence[ExportedProgram], lifted: dict[Node, Node]) -> list[Node]:
    """Insert a ``scan`` of the body, and return its results.

    The runtime cannot resize a loop's state or its stacked outputs, so those are padded to their largest sizes.
    """
    add, (state, sequences, others) = Builder(node), split_scan_inputs(site, list[Any](node.args)[1])
    values, count = node.meta["val"], site.carries
    sizes = [[_size_node(node, size) for size in value.shape[index >= count :]] for index, value in enumerate(values)]
    numbers = list(dict.fromkeys(size for own in sizes for size in own if size))
    state = [_pad(add, item, own) for item, own in zip(state, sizes, strict=False)]
    rest = [*others, *lifted.values(), *numbers]
    with torch_compat.fake_mode(node.graph):
        items = [x.meta["val"].new_empty(shape(x)[1:]) for x in sequences]
    graph, inputs = _empty_graph([*(x.meta["val"] for x in state), *items, *(x.meta["val"] for x in rest)])
    inside = dict(zip(rest, inputs[len(inputs) - len(rest) :], strict=True))
    inner_sizes = [[inside.get(size) for size in own] for own in sizes]  # type: ignore[arg-type]
    within = Builder(graph.output_node())
    given = [_unpad(within, item, own) for item, own in zip(inputs[:count], inner_sizes, strict=False)]
    given += inputs[count : count + len(sequences) + len(others)]
    results = _copy_into(graph, bodies[0], given, {old: inside[new] for old, new in lifted.items()})
    results = [_pad(within, item, own) for item, own in zip(results, inner_sizes, strict=True)]
    # The runtime writes the state back one tensor at a time, before it reads the step's other results. A result that
    # shares memory with the old state is therefore copied.
    results = [within(_edge("copy"), x, x) if owner_of(x) in inputs[:count] else x for x in results]
    body = add._attribute(_finish_body(graph, bodies[0], results))
    call = add._unevaluated(torch_compat.SCAN, (body, state, sequences, rest), {})
    with torch_compat.fake_mode(node.graph):
        steps = [() if index < count else shape(sequences[0])[:1] for index in range(len(values))]
        call.meta["val"] = [x.meta["val"].new_empty((*own, *shape(x))) for x, own in zip(results, steps, strict=True)]
    results = [add(operator.getitem, call, index) for index in range(len(values))]
    # The stacked outputs become dynamic when the program is emitted, which a view of them does not allow.
    results[count:] = [add(_edge("copy"), result, result) for result in results[count:]]
    return [_unpad(add, result, own) for result, own in zip(results, sizes, strict=True)]


def _size_node(node: Node, size: Any) -> Node | None:
    """Return a node before ``node`` that computes ``size``, or None if the size is static."""
    low, high = torch_compat.size_range(size)
    if low == high:
        return None
    for source in (*node.all_input_nodes, *(other for other in node.graph.nodes if other < node)):
        for axis, own in enumerate(shape(source) if is_tensor(source) else ()):
            if same_size(own, size):
                return Builder(node)(torch.ops.aten.sym_size.int, source, axis)
    raise ExportError(
        f"A loop's result has a dynamic size that nothing before it has ({source_lines.quoted(node)}).",
        "Change that size after the loop, and not in its body.",
        code="unsupported-model",
    )


def _pad(add: Builder, node: Node, sizes: Sizes) -> Node:
    """Pad each dynamic dimension with zeros to its largest size."""
    pads: list[Any] = []
    for size in reversed(sizes):
        pads += [0, add(operator.sub, torch_compat.size_range(size.meta["val"])[1], size) if size else 0]
    return add(_edge("constant_pad_nd"), node, pads, 0) if any(sizes) else node


def _unpad(add: Builder, node: Node, sizes: Sizes) -> Node:
    """Slice a padded tensor back to ``sizes``, which are the sizes of its last dimensions."""
    for axis, size in enumerate(sizes, len(shape(node)) - len(sizes)):
        node = add(_edge("slice_copy", "Tensor"), node, axis, 0, size) if size else node
    return node


def _empty_graph(values: Sequence[Any]) -> tuple[Graph, list[Node]]:
    graph = Graph()
    inputs = [graph.placeholder(f"body_input_{index}") for index in range(len(values))]
    for node, value in zip(inputs, values, strict=True):
        node.meta["val"] = value
    graph.output(())
    return graph, inputs


def _copy_into(graph: Graph, body: ExportedProgram, inputs: Sequence[Node], constants: dict[Node, Node]) -> list[Node]:
    """Copy the body's nodes into ``graph``, and return its outputs.

    The body was traced by itself, so its fake values are computed again with the sizes of the surrounding graph.
    """
    copies = dict(zip(programs.user_inputs(body), inputs, strict=True)) | constants
    with graph.inserting_before(graph.output_node()), torch_compat.fake_mode(graph), torch.no_grad():
        for node in (node for node in body.graph.nodes if node.op in ("get_attr", "call_function")):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            _evaluate(copies[node], body.graph_module)
    return [copies[node] for node in programs.user_outputs(body)]


def _evaluate(node: Node, owner: GraphModule) -> None:
    """Compute the node's fake value again, and those of all nodes in its bodies."""
    if node.op != "call_function":
        return
    args: Any
    args, kwargs = torch.fx.map_arg(
        (node.args, node.kwargs), lambda x: getattr(owner, str(x.target)) if x.op == "get_attr" else x.meta["val"]
    )
    if node.target in (torch_compat.COND, torch_compat.SCAN):
        is_scan = node.target is torch_compat.SCAN
        inputs = [*args[1], *(x.new_empty(x.shape[1:]) for x in args[2]), *args[3]] if is_scan else args[3]
        for body in args[:1] if is_scan else args[1:3]:
            for placeholder, value in zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True):
                placeholder.meta["val"] = value
            for inner in body.graph.nodes:
                _evaluate(inner, body)
    node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _finish_body(graph: Graph, body: ExportedProgram, results: Sequence[Node]) -> GraphModule:
    graph.output_node().args = (tuple(results),)
    return GraphModule(body.graph_module, graph)
