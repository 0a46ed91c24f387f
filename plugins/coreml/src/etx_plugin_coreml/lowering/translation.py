"""Translate nodes of the Edge dialect to a MIL program, one at a time.

coremltools' PyTorch frontend translates each operator, unless ``rewrites`` has it. This module joins the results. In
the program, every float is float32 and every integer is int32, and a tensor of more than five axes is flat.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from etx.graph import is_tensor, shape
from etx_plugin_coreml import _compat
from etx_plugin_coreml._compat import Var, ct, mb, types
from etx_plugin_coreml.lowering import nodes, rewrites


@dataclass(frozen=True)
class Subgraph:
    """``state`` maps each buffer that Core ML keeps to the node with its new value."""

    calls: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    constants: Mapping[Node, torch.Tensor]
    state: Mapping[Node, Node] = field(default_factory=dict)

    @property
    def input_names(self) -> list[str]:
        return [f"input_{index}" for index in range(len(self.inputs))]

    @property
    def input_shapes(self) -> list[tuple[Any, ...]]:
        """The runtime passes a tensor that has no axis with one."""
        return [shape(node) or (1,) for node in self.inputs]


class TranslationError(Exception):
    """coremltools failed on ``node``."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"coremltools cannot convert {node.target}")
        self.node = node


def translate(graph: Subgraph, target: int) -> _compat.Program:
    """Return the program for that iOS release. Call it inside ``_compat.building``."""
    symbols: dict[Any, Any] = {}

    def symbol(size: Any) -> Any:
        return size if isinstance(size, int) else symbols.setdefault(_compat.expression(size), _compat.get_new_symbol())

    placeholders = {
        name: mb.placeholder(list(map(symbol, sizes)), _edge_type(node))
        for name, node, sizes in zip(graph.input_names, graph.inputs, graph.input_shapes, strict=True)
    }
    states = {node: f"state_{index}" for index, node in enumerate(graph.state)}
    placeholders |= {name: mb.state_tensor_placeholder(shape(node), types.fp16) for node, name in states.items()}
    with _compat.Function(placeholders, opset_version=ct.target[f"iOS{target}"]) as function:
        values: dict[Node, Any] = {}
        with _compat.made_for(""):
            for name, node in zip(graph.input_names, graph.inputs, strict=True):
                values[node] = _conformed(function.inputs[name], node)
            values |= {
                node: _conformed(mb.read_state(input=function.inputs[name]), node) for node, name in states.items()
            }
        _add_calls(graph, values, {node: function.inputs[name] for node, name in states.items()}, target)
        with _compat.made_for(""):
            function.set_outputs([_output(values[node], node, index) for index, node in enumerate(graph.outputs)])
    program = _compat.Program()
    program.add_function("main", function)
    _compat.finish_translation(program)
    return program


def _add_calls(graph: Subgraph, values: dict[Node, Any], states: Mapping[Node, Var], target: int) -> None:
    sizes: dict[Any, Var] = {}
    for node in graph.calls:
        with _compat.made_for(node.name), _blaming(node):
            if nodes.is_weight(node) and all(source in graph.constants for source in node.all_input_nodes):
                values[node] = rewrites.stored_weight(node, graph.constants, target)
                continue
            for source in (source for source in node.all_input_nodes if source not in values):
                values[source] = _constant(graph.constants[source], source.name)
            if node.target is operator.getitem:
                values[node] = _conformed(values[node.all_input_nodes[0]][node.args[1]], node)
            elif nodes.is_size(node):
                key = str(node.meta["val"])
                values[node] = sizes[key] = sizes.get(key) or rewrites.converted(_translated(node, values), "int32")
            else:
                result = _translated(node, values)
                is_single = isinstance(result, Var) and not is_tensor(node)
                values[node] = _conformed(result, node) if is_tensor(node) else [result] if is_single else result
            # Core ML updates state in place if the write comes at once, and later operators read the state itself.
            for state in (state for buffer, state in states.items() if graph.state[buffer] is node):
                written = mb.coreml_update_state(state=state, value=mb.cast(x=values[node], dtype="fp16"))
                values[node] = mb.cast(x=written, dtype="fp32")


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TranslationError(node) from error


def _translated(node: Node, values: Mapping[Node, Any]) -> Any:
    result = rewrites.translate(node, values)
    return _compat.translate(node, values) if result is None else result


def _constant(value: torch.Tensor, name: str) -> Var:
    if value.is_floating_point():
        value = value.float()
    elif value.dtype != torch.bool:
        if not torch.equal(value.int().to(value.dtype), value):
            raise OverflowError(f"{name} does not fit into int32")
        value = value.int()
    array = value.contiguous().numpy()
    return mb.const(val=array.reshape(-1) if array.ndim > nodes.MOST_AXES else array[()], name=name)


def _edge_type(node: Node) -> Any:
    """Core ML's inputs and outputs have few types, and the runtime converts the others."""
    return types.fp32 if node.meta["val"].is_floating_point() else types.int32


def _conformed(var: Var, node: Node) -> Var:
    """Return ``var`` with the type and the axes of ``node``, and with every size fixed that PyTorch knows to be."""
    dtype, sizes = node.meta["val"].dtype, shape(node)
    var = rewrites.converted(var, "bool" if dtype == torch.bool else types.builtin_to_string(_edge_type(node)))
    if len(sizes) > nodes.MOST_AXES:
        return var
    if var.rank != len(sizes):
        return rewrites.reshaped(var, sizes)
    pairs = [(ours, theirs) for ours, theirs in zip(sizes, var.shape, strict=True) if isinstance(ours, int)]
    if any(not _compat.is_symbolic(theirs) and ours != theirs for ours, theirs in pairs):
        raise ValueError(f"The shape is {var.shape}, and should be {sizes}")
    return rewrites.reshaped(var, sizes) if any(_compat.is_symbolic(theirs) for _, theirs in pairs) else var


def _output(var: Var, node: Node, index: int) -> Var:
    """Each output is a variable of its own, even if it equals an input or another output."""
    var = rewrites.converted(var, types.builtin_to_string(_edge_type(node)))
    return mb.identity(x=var if var.rank else mb.reshape(x=var, shape=np.ones(1, np.int32)), name=f"output_{index}")
