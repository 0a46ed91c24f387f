"""Find the float weight or bias from which a constant of a quantized graph was made."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch.fx import Node

from etx.graph import module_globs
from etx.graph.builder import get_mark
from etx.graph.constants import Constants
from etx.graph.nodes import is_tensor, op_name
from etx.job.method import Method
from etx.spec.context import Context
from etx.steps.supplies import float_weights

# The shared fitting passes mark a layer with an index into the list of this name in ``context.state``.
_FLOAT_LAYER = "etx_float_layer"


class FloatWeights:
    """The float weights of a method, taken just before it is quantized.

    Tracing renames nodes, so a constant is identified by its module, its shape and its values. A weight that a source
    transform has replaced is looked up in the original model.
    """

    def __init__(self, method: Method, context: Context) -> None:
        self._context = context
        program, original = method.program, method.model.module
        self._layers = dict(original.named_modules()) if isinstance(original, torch.nn.Module) else {}
        self._by_module: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
        values: dict[Node, Any] = dict(Constants(program))
        for node in program.graph.nodes:
            known = [source for source in node.all_input_nodes if source in values]
            if node.op != "call_function" or "quantize" in op_name(node):
                continue
            if known and known == node.all_input_nodes and is_tensor(node) and not node.is_impure():
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
            else:
                floats = (values[source] for source in known if values[source].is_floating_point())
                self._by_module[module_globs.module_name(node)].extend(floats)
        self._weights = float_weights(method)

    def of_layer(self, layer: Node, weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[Any, Any]:
        """Return the layer's float weight and bias. A pass that rescaled the layer has left a function for that."""
        if (number := get_mark(layer, _FLOAT_LAYER)) is not None:
            return self._context.state[_FLOAT_LAYER][number](self._weights)
        return self.nearest(layer, weight), None if bias is None else self.nearest(layer, bias)

    def nearest(self, reader: Node, value: torch.Tensor) -> torch.Tensor | None:
        """Return the float tensor of the reader's module that has the shape of ``value`` and is closest to it."""
        name = module_globs.module_name(reader)
        found = [item for item in self._by_module[name] if item.shape == value.shape]
        if len(found) > 1:
            return min(found, key=lambda item: float((item - value).square().sum()))
        if found:
            return found[0]
        weight = getattr(self._layers.get("" if name == module_globs.ROOT else name), "weight", None)
        return weight if isinstance(weight, torch.Tensor) and weight.shape == value.shape else None
