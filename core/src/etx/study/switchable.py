"""A quantized graph in which any module can be put back in float, without calibrating again."""

from __future__ import annotations

import collections
import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx.graph import module_globs, programs
from etx.graph.nodes import op_name
from etx.job.method import Function
from etx.steps.quantize.keep_float import fused_head, reads_integers, writes_integers


@dataclass(frozen=True)
class _Edge:
    """``reader`` gets ``rounded`` while any of ``owners`` is quantized, and otherwise ``exact``. All are names."""

    reader: str
    rounded: str
    exact: str
    owners: frozenset[str]


def _is(node: Any, kind: str) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and f".{kind}_" in op_name(node)


class Switchable:
    """``module`` has its weights unfolded. Those that a source transform has replaced are found in ``original``."""

    def __init__(self, module: GraphModule, original: Any, state: Collection[str]) -> None:
        self._module, self._state = module, state
        self._edges: list[_Edge] = []
        self.modules: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        programs.mute_assertions(module)
        constants = self._constants()
        for node in [node for node in module.graph.nodes if _is(node, "dequantize")]:
            rounded = self._stored(node, constants[node]) if node in constants else node
            for reader in [reader for reader in node.users if not _is(reader, "quantize")]:
                if exact := self._exact(node, reader, original):
                    reader.replace_input_with(node, rounded)
                    self._add(reader, rounded, exact, constants.get(node))

    def _constants(self) -> dict[Node, Any]:
        """The rounded weights, which would otherwise be computed for every sample."""
        runner = torch.fx.Interpreter(self._module)
        for node in self._module.graph.nodes:
            is_step = any(part in op_name(node) for part in ("quantize_", "access_subclass_inner_tensor"))
            is_stored = node.op == "get_attr" and node.target not in self._state
            if is_stored or (is_step and all(source in runner.env for source in node.all_input_nodes)):
                with torch.no_grad():
                    runner.env[node] = runner.run_node(node)
        return runner.env

    def _stored(self, before: Node, value: torch.Tensor) -> Node:
        name = f"stored_{len(list(self._module.buffers()))}_{before.name}"
        self._module.register_buffer(name, value.detach())
        with self._module.graph.inserting_before(before):
            return self._module.graph.get_attr(name)

    def _exact(self, node: Any, reader: Node, original: Any) -> Node | None:
        source = node
        while _is(source, "dequantize") and _is(source.args[0], "quantize"):
            source = source.args[0].args[0]
        if source is not node:
            return source
        layers = dict(original.named_modules()) if isinstance(original, torch.nn.Module) else {}
        weight = getattr(layers.get(["", *module_globs.module_paths(reader)][-1]), "weight", None)
        return self._stored(node, weight) if weight is not None and weight.shape == node.meta["val"].shape else None

    def _add(self, reader: Node, rounded: Node, exact: Node, weight: torch.Tensor | None) -> None:
        sides = [node for node, has in ((reader, reads_integers), (exact, writes_integers)) if has(node)] or [reader]
        owners = [module_globs.module_name(fused_head(node)) for node in sides if node.op == "call_function"]
        self._edges.append(_Edge(reader.name, rounded.name, exact.name, frozenset(owners)))
        for owner in owners:
            self.modules[owner].update(weights=0, products=0)
        result = reader.meta.get("val")
        if owners and weight is not None and weight.dim() > 1 and isinstance(result, torch.Tensor):
            products = programs.example_count(result) * weight[0].numel()
            self.modules[owners[0]].update(weights=weight.numel(), products=products)

    def function(self, in_float: Collection[str]) -> Function:
        graph = copy.deepcopy(self._module.graph)
        nodes = {old.name: new for old, new in zip(self._module.graph.nodes, graph.nodes, strict=True)}
        for edge in self._edges:
            if edge.owners <= set(in_float):
                nodes[edge.reader].replace_input_with(nodes[edge.rounded], nodes[edge.exact])
        module = GraphModule(self._module, graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        for name in self._state:
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, module.get_buffer(name).clone())

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            with torch.no_grad():
                return [output.clone() for output in module(*(tensor.clone() for tensor in inputs))]

        run.module = module  # type: ignore[attr-defined]
        return run
