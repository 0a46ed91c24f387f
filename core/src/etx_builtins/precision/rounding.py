"""Run a calibrated graph with only some of its layers rounded, to learn which of them cause the loss."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx.data.samples import Sample
from etx.graph import programs, writes
from etx.graph.nodes import shape
from etx.job.group import set_state
from etx.job.method import DYNAMIC, FLOAT, Method
from etx.steps.quantize.keep_float import ANNOTATION, fused_head, is_stored, reads_integers, writes_integers
from etx_builtins.precision import observers, unknown_ranges
from etx_builtins.precision.gaps import CalibrationGap
from etx_builtins.precision.widening import WIDE

# The observers of a node's arguments, and the observer of its result.
_Observers = tuple[dict[Node, Any], Any]


def round_by_row(values: torch.Tensor, lowest: int, highest: int) -> torch.Tensor:
    """Return ``values`` after dynamic quantization and dequantization, with one range for each row."""
    low, high = values.amin(-1, keepdim=True).clamp_max(0), values.amax(-1, keepdim=True).clamp_min(0)
    scale = ((high - low) / (highest - lowest)).clamp_min(torch.finfo(values.dtype).tiny)
    zero = (lowest - low / scale).round()
    return (values / scale).round_().clamp_(lowest - zero, highest - zero).mul_(scale)


class PartlyRoundedGraph(observers.Unobserved):
    """A calibrated graph in which each layer can be rounded or left in float.

    A layer is an operator together with those that the quantizer fused with it. ``layers`` lists the first node of
    each. With ``joins_views``, an operator that only passes on its input's range belongs to that input's layer too.
    """

    def __init__(self, module: GraphModule, method: Method, joins_views: bool = False) -> None:
        super().__init__(module)
        programs.mute_assertions(module)
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        self._observers = {
            node: _observers_around(node) for node in calls if reads_integers(node) or writes_integers(node)
        }
        self._heads = {node: fused_head(node) for node in self._observers}
        for node, (inputs, of_result) in self._observers.items() if joins_views else ():
            if list(inputs.values()) == [of_result]:
                self._heads[node] = self._heads.get(observers.source_of(*inputs), node)
        self.layers = list(dict.fromkeys(self._heads.values()))
        self._initial = {name: value for name, value in module.named_buffers() if name in method.state}
        for name, value in self._initial.items():  # The method's other graphs share these tensors.
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, value.clone())
        self._precise: Mapping[Node, str] = {}
        self._grid = functools.cache(lambda observer: observer.calculate_qparams())
        self.module: GraphModule = module
        self._weights: dict[Node, torch.Tensor] = {}

    def weights_of(self, layer: Node) -> int:
        """Return the number of elements in the layer's weights."""
        stored = (source for source in map(observers.source_of, self._observers[layer][0]) if is_stored(source))
        return sum(math.prod(shape(source)) for source in stored if "val" in source.meta and len(shape(source)) > 1)

    @property
    def fewest_steps(self) -> int:
        """Return the smallest number of quantization levels that any layer's input has."""
        used = (observer for inputs, _ in self._observers.values() for observer in inputs.values())
        return min((item.quant_max - item.quant_min + 1 for item in used if _rounds(item)), default=0)

    def outputs(self, samples: Sequence[Sample], precise: Mapping[Node, str]) -> list[Sequence[torch.Tensor]]:
        """Run the samples from the initial state. Layers that are not in ``precise`` are rounded as annotated."""
        self._precise, results = precise, list[Sequence[torch.Tensor]]()
        set_state(self.module, self._initial)
        with torch.no_grad():
            for sample in samples:
                set_state(self.module, sample.state)
                results.append([output.clone() for output in self.run(*sample.tensors)])
        return results

    def clips(self, samples: Sequence[Sample]) -> bool:
        """Tell whether the samples exceed the calibrated ranges."""
        set_state(self.module, self._initial)
        return bool(unknown_ranges.find_by_trial(self.module, [CalibrationGap("", samples)]))

    def run_node(self, n: Node) -> Any:
        if n not in self._observers or (how := self._precise.get(self._heads[n])) == FLOAT:
            return super().run_node(n)
        inputs, of_result = self._observers[n]

        def given(source: Node) -> Any:
            value = self.env[source]
            if source not in inputs or source in writes.written(n):
                return value
            if not is_stored(observers.source_of(source)):
                return value if how == WIDE else self._round(value, inputs[source], how == DYNAMIC)
            if source not in self._weights:
                self._weights[source] = self._round(value, inputs[source], False)
            return self._weights[source]

        args, kwargs = torch.fx.map_arg((n.args, n.kwargs), given)
        result = n.target(*args, **kwargs)  # type: ignore[operator]
        return result if how in (DYNAMIC, WIDE) or of_result is None else self._round(result, of_result, False)

    def _round(self, value: Any, observer: Any, by_row: bool) -> Any:
        if not (_rounds(observer) and isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
            return value
        lowest, highest = observer.quant_min, observer.quant_max
        if by_row or getattr(observer, "is_dynamic", False):
            return round_by_row(value, lowest, highest)
        scale, zero = self._grid(observer)
        sizes = [-1, *[1] * (value.dim() - observer.ch_axis - 1)] if scale.numel() > 1 else []
        scale, zero = scale.reshape(sizes), zero.reshape(sizes)
        return (((value / scale).round_() + zero).clamp_(lowest, highest) - zero).mul_(scale)


def _rounds(observer: Any) -> bool:
    """Tell whether the observer quantizes to at most 16 bits. A bias has 32 bits, or no range of its own."""
    is_narrow = not observer.dtype.is_floating_point and observers.bits(observer) <= 16
    return is_narrow and getattr(observer, "quant_min", None) is not None


def _observers_around(node: Node) -> _Observers:
    asked = {source for source, spec in node.meta[ANNOTATION].input_qspec_map.items() if spec}
    seen = {source: observers.observer_of(source) for source in node.all_input_nodes}
    inputs = {
        source: item for source, item in seen.items() if item is not None and observers.source_of(source) in asked
    }
    results = (item for item in map(observers.observer_of, node.users) if item is not None)
    return inputs, next(results, None) if writes_integers(node) else None
