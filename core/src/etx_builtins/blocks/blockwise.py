"""Convert a deep graph to the Edge dialect block by block, so that identical layers are traced only once.

The conversion traces a graph a dozen times, and never reads the values of a weight. The converted blocks are joined
into the graph that converting the whole would have produced, before any pass or backend sees them.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from etx._compat import torch_compat
from etx.graph import module_globs, programs, writes
from etx.graph.constants import Constants
from etx.graph.nodes import op_name
from etx.steps.lower.keep_on_cpu import is_kept
from etx_builtins.blocks import _compat
from etx_builtins.blocks.repeats import Block, blocks_of, own_numbers

# Converting a block has a fixed cost, about that of tracing some dozens of nodes.
_FEWEST_SAVED_NODES = 300
# A marked node of a template has its position under this key, so that each copy gets the marks of its own layer.
_NUMBER = "etx_number_in_block"


def to_edge(
    methods: Mapping[str, ExportedProgram], partitioners: Sequence[Any], config: Any, kept_on_cpu: Sequence[str]
) -> dict[str, ExportedProgram] | None:
    """Return every method in the Edge dialect, or None if no method has enough repeated layers."""
    cut = {name: _Blocks(program, kept_on_cpu) for name, program in methods.items()}
    if not any(blocks.templates for blocks in cut.values()):
        return None
    parts = {name: blocks.templates or [methods[name]] for name, blocks in cut.items()}
    converted = {name: [_compat.to_edge(part, partitioners, config) for part in parts[name]] for name in parts}
    verifier = _compat.edge_verifier(config)
    return {
        name: blocks.joined(converted[name], verifier) if blocks.templates else converted[name][0]
        for name, blocks in cut.items()
    }


class _Blocks:
    """A program that is cut into blocks.

    ``templates`` holds one program to convert for each form of block. It is empty if cutting would not save time.
    """

    def __init__(self, program: ExportedProgram, kept_on_cpu: Sequence[str]) -> None:
        self._program, signature = program, program.graph_signature
        state = set(signature.buffers_to_mutate.values())
        pairs = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        self._stored = {node: spec for node, spec in pairs if spec.target and spec.target not in state}
        describe = functools.partial(self._describe, kept_on_cpu)
        self._blocks: list[Block] = []
        if len(program.graph.nodes) > _FEWEST_SAVED_NODES and _can_be_cut(program.graph):
            _copy_size_expressions(program.graph)
            _sink_weight_conversions(program.graph)
            program.graph_module.recompile()
            self._blocks = blocks_of(program.graph, describe)
        self._first = {block.form: block for block in reversed(self._blocks)}
        saved = sum(len(block.nodes) for block in self._blocks if block is not self._first[block.form])
        pays = saved >= _FEWEST_SAVED_NODES and all(map(self._can_convert_alone, self._blocks))
        self.templates = [self._template(block) for block in self._first.values()] if pays else []

    def _describe(self, kept_on_cpu: Sequence[str], node: Node) -> Hashable:
        """Return what must also match in corresponding nodes: a weight's kind, a node's place, and plugins' marks."""
        if node.op == "placeholder":
            return node in self._stored and self._stored[node].kind
        marks = sorted(name for name in node.meta.get("custom", {}) if not name.startswith("etx_"))
        return node.op == "call_function" and (is_kept(node, kept_on_cpu), *marks)

    def _can_convert_alone(self, block: Block) -> bool:
        """Tell whether the block's inputs and outputs allow it to be converted by itself.

        Tensors must be contiguous: the Edge dialect has no views, so another memory layout would cause a copy. No
        output may come from a quantize or dequantize node: a partitioner keeps a quantized layer whole only if it sees
        the conversions before it.
        """
        passed_on = [node for node in block.outputs if not _is_only_returned(node)]
        values = [node.meta.get("val") for node in (*block.inputs, *passed_on)]
        targets = [self._stored[node].target for node in block.inputs if node in self._stored]
        is_distinct = len(set(targets)) == len(targets)
        return (
            is_distinct
            and bool(block.outputs)
            and not any("quantize" in op_name(node) for node in block.outputs)
            and all(isinstance(value, torch.SymInt) or _is_plain_contiguous(value) for value in values)
        )

    def _template(self, block: Block) -> ExportedProgram:
        """Return the block as a program of its own."""
        graph, copies, specs = Graph(), dict[Node, Node](), []
        for node in sorted(block.inputs, key=lambda node: node not in self._stored):
            copies[node] = new = graph.placeholder(f"input_{block.inputs.index(node)}")
            new.meta["val"] = node.meta["val"]
            spec = self._stored.get(node, InputSpec(InputKind.USER_INPUT, _argument(new), None))
            specs.append(InputSpec(spec.kind, _argument(new), spec.target, spec.persistent))
        for number, node in enumerate(block.nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if any(not name.startswith("etx_") for name in node.meta.get("custom", {})):
                copies[node].meta["custom"] = node.meta["custom"] | {_NUMBER: number}
        graph.output(tuple(copies[node] for node in block.outputs))
        results = [OutputSpec(OutputKind.USER_OUTPUT, _argument(copies[node]), None) for node in block.outputs]
        targets, names = {spec.target for spec in specs}, [spec.arg.name for spec in specs if not spec.target]
        return programs.rebuilt(
            self._program,
            GraphModule(torch.nn.Module(), graph),
            graph_signature=ExportGraphSignature(specs, results),
            state_dict={name: value for name, value in self._program.state_dict.items() if name in targets},
            constants={name: value for name, value in self._program.constants.items() if name in targets},
            module_call_graph=torch_compat.flat_call_graph(names, len(results)),
            example_inputs=None,
        )

    def joined(self, converted: Sequence[ExportedProgram], verifier: Any) -> ExportedProgram:
        """Assemble the whole method from the converted ``templates``, and return it."""
        old, graph = self._program, Graph()
        by_form = dict(zip(self._first, converted, strict=True))
        copies = {node: graph.node_copy(node) for node in old.graph.find_nodes(op="placeholder")}
        lifted: dict[Node, torch.Tensor] = {}
        for block in self._blocks:
            first = self._first[block.form]
            pairs = list(zip(first.inputs, map(copies.__getitem__, block.inputs), strict=True))
            weights = {self._stored[node].target: own for node, own in pairs if node in self._stored}
            inputs = (own for node, own in pairs if node not in self._stored)
            template, bound = by_form[block.form], dict[Node, Node]()
            stored: dict[Any, Any] = {**template.state_dict, **template.constants}
            placeholders = template.graph.find_nodes(op="placeholder")
            for node, spec in zip(placeholders, template.graph_signature.input_specs, strict=True):
                if spec.kind == InputKind.USER_INPUT or spec.target in weights:
                    bound[node] = weights.get(spec.target) or next(inputs)
                else:  # The conversion has turned a Python number into a constant tensor.
                    with graph.inserting_before(next(iter(graph.nodes))):
                        bound[node] = graph.placeholder(f"etx_lifted_{len(lifted)}")
                    bound[node].meta["val"], lifted[bound[node]] = node.meta["val"], stored[spec.target]
            results = _inline(graph, template.graph, bound, first, block)
            copies.update(zip(block.outputs, results, strict=True))
        graph.node_copy(old.graph.output_node(), copies.__getitem__)
        signature = copy.deepcopy(old.graph_signature)
        for spec, node in zip(signature.input_specs, old.graph.find_nodes(op="placeholder"), strict=True):
            spec.arg = _argument(copies[node])
        returned: Any = graph.output_node().args[0]
        for result, node in zip(signature.output_specs, returned, strict=True):
            result.arg = _argument(node)
        signature.input_specs[:0] = [InputSpec(InputKind.BUFFER, _argument(n), n.name, True) for n in reversed(lifted)]
        for number, node in enumerate((node for node in graph.nodes if node.op == "call_function"), 1):
            node.meta["debug_handle"] = number
        result = programs.rebuilt(
            old,
            GraphModule(torch.nn.Module(), graph),
            graph_signature=signature,
            state_dict=old.state_dict | {node.name: value for node, value in lifted.items()},
            range_constraints={key: ends for item in (old, *converted) for key, ends in item.range_constraints.items()},
            verifiers=[verifier],
        )
        Constants(result).sweep()
        programs.repair(result)
        return result


def _inline(graph: Graph, template: Graph, copies: dict[Node, Node], first: Block, block: Block) -> list[Node]:
    """Append a copy of ``template`` to ``graph`` in place of ``block``, and return its outputs.

    The template was made from the block ``first``. ``copies`` maps the template's inputs to nodes of ``graph``.
    """
    places = {_origin(old): new.meta.get("nn_module_stack") for old, new in zip(first.nodes, block.nodes, strict=True)}
    # The conversion keeps these in their order.
    conversions = iter([found for node in block.nodes if (found := own_numbers(node))])
    for node in template.nodes:
        if node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            for place, value in next(conversions).items() if own_numbers(node) else ():
                copies[node].update_arg(place, value)
            if stack := places.get(_origin(node)):
                copies[node].meta["nn_module_stack"] = stack
            if (number := node.meta.get("custom", {}).get(_NUMBER)) is not None:
                copies[node].meta["custom"] = node.meta["custom"] | block.nodes[number].meta["custom"]
                del copies[node].meta["custom"][_NUMBER]
    assert next(conversions, None) is None
    return [copies[node] for node in template.output_node().args[0]]  # type: ignore[union-attr,index]


def _origin(node: Node) -> tuple[str, ...]:
    return tuple(module_globs.module_paths(node))


def _can_be_cut(graph: Graph) -> bool:
    """Tell whether the graph has no control flow, no in-place writes and no static quantization.

    With static quantization, a partitioner judges a layer together with the quantize node after it. A quantize node
    that only writes to a cache does not count.
    """
    conversions = (node for node in graph.nodes if op_name(node).endswith(".quantize_per_tensor.default"))
    is_static = any(user.target is not torch_compat.FUNCTIONAL_CALL for node in conversions for user in node.users)
    return not is_static and not any(node.op == "get_attr" or writes.written(node) for node in graph.nodes)


def _copy_size_expressions(graph: Graph) -> None:
    """Copy each expression of a data-dependent integer to just before every node that uses it.

    A block can take an integer that was read from a tensor as an input, but not an expression of such an integer.
    """
    for node in reversed(graph.nodes):
        value = node.meta.get("val")
        if (
            isinstance(value, torch.SymInt)
            and torch_compat.depends_on_values(value)
            and torch_compat.schema(node) is None
        ):
            for user in list(node.users) if node.target is not operator.getitem else ():
                with graph.inserting_before(user):
                    user.replace_input_with(node, own := graph.node_copy(node))
                own.meta["nn_module_stack"] = user.meta.get("nn_module_stack", {})
    graph.eliminate_dead_code(lambda node: node.is_impure() or not isinstance(node.meta.get("val"), torch.SymInt))


def _sink_weight_conversions(graph: Graph) -> None:
    """Move each weight's dequantize node to just before its first user. PT2E leaves them at the top of the graph."""
    for node in list(graph.nodes):
        is_of_inputs = all(source.op == "placeholder" for source in node.all_input_nodes)
        if node.op == "call_function" and "dequantize" in op_name(node) and is_of_inputs and node.users:
            min(node.users).prepend(node)


def _is_only_returned(node: Node) -> bool:
    """Tell whether ``node`` is a contiguous result that no later block reads, so that its size may depend on values."""
    value: Any = node.meta.get("val")
    is_contiguous = torch_compat.is_plain_fake(value) and value.is_contiguous()
    return is_contiguous and all(user.op == "output" for user in node.users)


def _is_plain_contiguous(value: Any) -> bool:
    return torch_compat.is_plain_fake(value) and not torch_compat.depends_on_values(value) and value.is_contiguous()


def _argument(node: Node) -> TensorArgument | SymIntArgument:
    return (SymIntArgument if isinstance(node.meta["val"], torch.SymInt) else TensorArgument)(node.name)
