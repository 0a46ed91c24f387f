"""Simulate a quantized graph in which any module can be switched to float, without calibrating or fitting again."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.graph import module_globs, programs
from etx.graph.builder import is_marked
from etx.graph.nodes import arguments, is_tensor, op_name, short_name
from etx.job.method import Function
from etx.steps.quantize.keep_float import fused_head, reads_integers, writes_integers
from etx_builtins.drafts.floats import FloatWeights
from etx_builtins.drafts.sizes import bits_of
from etx_builtins.precision.rounding import round_by_row


def _is_operator(node: Any, kind: str) -> bool:
    """Tell whether the node calls an operator of this ``kind``, which is ``quantize`` or ``dequantize``."""
    return isinstance(node, Node) and node.op == "call_function" and f".{kind}_" in op_name(node)


class ConversionOwners:
    """The modules for which each activation is quantized. Only ``annotated``, the quantizer's own graph, shows them."""

    def __init__(self, annotated: GraphModule | None) -> None:
        self._readers: dict[tuple[str, str], str] = {}
        self._writers: dict[tuple[str, str], str] = {}
        for node in annotated.graph.nodes if annotated else ():
            for table, has in ((self._readers, reads_integers), (self._writers, writes_integers)):
                if node.op == "call_function" and has(node):
                    table[self._key(node)] = module_globs.module_name(fused_head(node))

    @staticmethod
    def _key(node: Node) -> tuple[str, str]:
        return module_globs.module_name(node), short_name(node).replace("view", "reshape")

    def between(self, writer: Node, reader: Node) -> list[str]:
        """Return the modules that need the tensor between ``writer`` and ``reader`` to be quantized."""
        found = [self._readers.get(self._key(reader)), self._writers.get(self._key(writer))]
        fallback = [module_globs.module_name(reader)] * (reader.op == "call_function")
        return [name for name in found if name] or fallback


class _Choice(torch.nn.Module):
    """A switch that returns the rounded value while any of its owners is quantized, and otherwise the exact value."""

    def __init__(self, owners: Collection[str]) -> None:
        super().__init__()
        self.owners, self.is_exact = frozenset(owners), False

    def forward(self, rounded: Any, exact: Any) -> Any:
        return exact if self.is_exact else rounded


class _Conversion(torch.nn.Module):
    """A quantization operator that is skipped while nothing reads its result."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.is_needed = function, True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if self.is_needed else None


class SwitchableGraph:
    """A quantized graph with a switch before each reader of a rounded value.

    ``program`` is the graph after the ``quantized`` passes.
    """

    def __init__(
        self, program: ExportedProgram, floats: FloatWeights, owners: ConversionOwners, state: Collection[str]
    ) -> None:
        self._module = module = torch_compat.unlift(program)
        self._initial = {name: module.get_buffer(name).clone() for name in state}
        self._parts: dict[Node, torch.nn.Module] = {}
        self._owners = owners
        self.modules: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        programs.mute_assertions(module)
        for node in [node for node in module.graph.nodes if short_name(node) == "_assert_tensor_metadata"]:
            module.graph.erase_node(node)
        self._values = self._constants()
        for node in [node for node in module.graph.nodes if _is_operator(node, "dequantize")]:
            readers = [reader for reader in node.users if not _is_operator(reader, "quantize")]
            if node in self._values:
                self._switch_constant(node, readers, floats)
            else:
                self._switch_activation(node, readers)
        for node in [node for node in module.graph.nodes if is_marked(node, "etx_corrects_rounding")]:
            for reader in list(node.users):
                self._choose(reader, node, node, node.all_input_nodes[0], [module_globs.module_name(node)])
        del self._values
        module.graph.eliminate_dead_code()
        for node in list(filter(_converts, module.graph.nodes)):
            self._replace_with_module(node, _Conversion(node.target))
        module.recompile()

    def _constants(self) -> dict[Node, Any]:
        """Return the value of each constant node, so that the rounded weights are computed only once."""
        runner = torch.fx.Interpreter(self._module)
        for node in self._module.graph.nodes:
            is_step = any(part in op_name(node) for part in ("quantize_", "access_subclass_inner_tensor"))
            is_stored = node.op == "get_attr" and node.target not in self._initial
            if is_stored or (is_step and all(source in runner.env for source in node.all_input_nodes)):
                with torch.no_grad():
                    runner.env[node] = runner.run_node(node)
        return runner.env

    def _switch_constant(self, node: Node, readers: Sequence[Node], floats: FloatWeights) -> None:
        value, source = self._values[node], _unrounded(node)
        rounded = self._store(node, value)
        for reader in readers:
            owners, given = self._owners.between(source, reader), arguments(reader)
            if given.get("bias") is node and _is_operator(given.get("weight"), "dequantize"):
                continue  # It will be switched with the weight.
            if given.get("weight") is node and "bias" in given:
                self._switch_layer(reader, node, rounded, floats, owners)
            else:
                exact = self._values[source] if source is not node else floats.nearest(reader, value)
                self._choose(reader, node, rounded, rounded if exact is None else self._store(node, exact), owners)
            if owners and value.dim() > 1 and is_tensor(reader):
                products = programs.example_numel(reader.meta["val"]) * value[0].numel()
                size = value.numel() * bits_of(node) // 8
                self.modules[owners[0]].update(weights=value.numel(), products=products, bytes=size)

    def _switch_layer(
        self, layer: Node, weight: Node, rounded: Node, floats: FloatWeights, owners: Sequence[str]
    ) -> None:
        """Switch the layer's weight and its bias. A pass may have changed or added the bias to offset the rounding."""
        bias = arguments(layer)["bias"]
        plain_weight, plain_bias = floats.of_layer(layer, self._values[weight], self._values.get(bias))
        self._choose(
            layer, weight, rounded, rounded if plain_weight is None else self._store(layer, plain_weight), owners
        )
        if bias in self._values:
            plain_bias = torch.zeros_like(self._values[bias]) if plain_bias is None else plain_bias
            self._choose(layer, bias, self._store(layer, self._values[bias]), self._store(layer, plain_bias), owners)

    def _switch_activation(self, node: Any, readers: Sequence[Node]) -> None:
        if (exact := _unrounded(node)) is node:
            return
        by_row = None
        for reader in readers:
            if isinstance(reader.meta.get("val"), int | torch.SymInt):
                reader.replace_input_with(node, exact)
                continue
            rounded = node
            # PT2E computes one dynamic range for a whole tensor, but the kernels of a linear layer use one for each
            # row.
            if short_name(reader) == "linear" and _has_dynamic_range(node):
                given = arguments(node)
                with self._module.graph.inserting_before(node):
                    rounded = by_row = by_row or self._module.graph.call_function(
                        round_by_row, (node.args[0].args[0], given["quant_min"], given["quant_max"])
                    )
            self._choose(reader, node, rounded, exact, self._owners.between(exact, reader))

    def _store(self, before: Node, value: torch.Tensor) -> Node:
        """Store ``value`` as a buffer, and return a new node that reads it."""
        name = f"stored_{len(self._values)}_{before.name}"
        self._module.register_buffer(name, value.detach())
        with self._module.graph.inserting_before(before):
            node = self._module.graph.get_attr(name)
        self._values[node] = value
        return node

    def _choose(self, reader: Node, old: Node, rounded: Node, exact: Node, owners: Sequence[str]) -> None:
        """Make ``reader`` take a choice between ``rounded`` and ``exact`` in place of ``old``."""
        with self._module.graph.inserting_before(reader):
            choice = self._module.graph.call_function(max, (rounded, exact))
        self._replace_with_module(choice, _Choice(owners))
        reader.replace_input_with(old, choice)
        for owner in owners:
            self.modules[owner].update(weights=0, products=0, bytes=0)

    def _replace_with_module(self, node: Node, part: torch.nn.Module) -> None:
        node.op, node.target = "call_module", f"switch_{len(self._parts)}"
        self._module.add_module(node.target, part)
        self._parts[node] = part

    def function(self, in_float: Collection[str]) -> Function:
        """Return the graph as a function, in its initial state and with the modules ``in_float`` not quantized.

        All such functions share one module, so a new one invalidates the previous one.
        """
        module, names, needed = self._module, set(in_float), set[Any]()
        for node in reversed(module.graph.nodes):
            part = self._parts.get(node)
            if isinstance(part, _Choice):
                part.is_exact = part.owners <= names
                needed.add(node.args[part.is_exact])
            elif part is None or node in needed:
                needed.update(node.all_input_nodes)
            if isinstance(part, _Conversion):
                part.is_needed = node in needed
        for name, value in self._initial.items():
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, value.clone())

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            with torch.no_grad():
                return [output.clone() for output in module(*(tensor.clone() for tensor in inputs))]

        run.module = module  # type: ignore[attr-defined]
        return run


def _unrounded(node: Any) -> Node:
    """Return the node whose value ``node`` rounds, by going back through pairs of quantize and dequantize nodes."""
    while _is_operator(node, "dequantize") and _is_operator(node.args[0], "quantize"):
        node = node.args[0].args[0]
    return node


def _has_dynamic_range(node: Any) -> bool:
    scale = node.args[1]
    return "per_tensor" in op_name(node) and isinstance(scale, Node) and scale.target is operator.getitem


def _converts(node: Node) -> bool:
    if node.target is operator.getitem:
        return _converts(node.all_input_nodes[0])
    is_step = any(part in op_name(node) for part in (".quantize_", ".dequantize_", ".choose_qparams"))
    return node.op == "call_function" and (is_step or node.target is round_by_row)
