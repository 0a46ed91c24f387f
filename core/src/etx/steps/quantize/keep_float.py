"""Leave chosen nodes in float under any backend's quantizer, by removing the quantizer's annotations from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import quantizer as pt2e

from etx._compat import torch_compat, torchao_compat
from etx.graph import module_globs, writes
from etx.graph.builder import EXACT, PREFERS_DYNAMIC, is_marked, mark, stays_on_cpu
from etx.graph.nodes import is_tensor, short_name
from etx.job.method import DYNAMIC

ANNOTATION = "quantization_annotation"


class KeepFloatQuantizer(pt2e.Quantizer):
    """This wraps a quantizer, and leaves in float the modules in ``globs`` and the nodes that ``choose`` returns.

    ``precise`` maps node names to ``FLOAT`` or ``DYNAMIC``. A ``DYNAMIC`` node is left in float too, unless the wrapped
    quantizer annotates it for dynamic quantization.
    """

    def __init__(
        self,
        quantizer: Any,
        globs: Sequence[str],
        choose: Callable[[GraphModule], set[Node]],
        precise: Mapping[str, str],
    ) -> None:
        super().__init__()
        self._quantizer, self._globs, self._choose, self._precise = quantizer, globs, choose, precise

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        return self._quantizer.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in model.graph.nodes:
            if self._precise.get(node.name) == DYNAMIC and node.op == "call_function":
                mark(node, PREFERS_DYNAMIC)
        model = self._quantizer.annotate(model) or model
        self._quantizer.validate(model)
        for part in model.modules() if self._globs else ():
            if isinstance(part, GraphModule):
                _remove_annotations(part, lambda node: module_globs.in_modules(node, self._globs))
        if spared := {node for node in model.graph.nodes if _gains_nothing(node) or self._must_stay_float(node)}:
            for node in spared:  # A neighbour, such as the output, may hold the annotation.
                node.meta.setdefault(ANNOTATION, pt2e.QuantizationAnnotation())
            _remove_annotations(model, spared.__contains__)
        if chosen := self._choose(model):
            _remove_annotations(model, chosen.__contains__)
        return model

    def _must_stay_float(self, node: Node) -> bool:
        wanted = self._precise.get(node.name)
        if wanted == DYNAMIC and (is_stored(node) or not needs_a_range(fused_head(node))):
            return False
        return wanted is not None and node.op != "output"

    def validate(self, model: GraphModule) -> None:
        """Do nothing, because ``annotate`` has validated the graph before it removed any annotation."""

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        self._quantizer.prepare_obs_or_fq_callback(model, observers)


def _gains_nothing(node: Node) -> bool:
    """Tell whether quantizing ``node`` is pointless, or is forbidden by its ``EXACT`` mark.

    No backend takes a tensor whose size depends on the data. Quantization then gains only in a layer's weights.
    """
    is_layer = short_name(node).startswith(("linear", "conv")) or fused_head(node) is not node
    return is_marked(node, EXACT) or (
        torch_compat.depends_on_values(node.meta.get("val")) and is_tensor(node) and not is_layer
    )


def is_stored(node: Node) -> bool:
    """Tell whether ``node`` is a weight or a constant, as opposed to a buffer that the model writes to."""
    return node.op == "get_attr" and not any(node in writes.written(user) for user in node.users)


def needs_a_range(node: Node) -> bool:
    """Tell whether ``node`` needs calibration. A weight-only or dynamically quantized layer does not."""
    specs = getattr(node.meta.get(ANNOTATION), "input_qspec_map", {}).items()
    of_inputs = [spec for source, spec in specs if spec and not is_stored(source)]
    is_dynamic = all(getattr(spec, "is_dynamic", False) for spec in of_inputs)
    return writes_integers(node) or not reads_integers(node) or not is_dynamic


def reads_integers(node: Node) -> bool:
    return any(getattr(node.meta.get(ANNOTATION), "input_qspec_map", {}).values())


def writes_integers(node: Node) -> bool:
    return getattr(node.meta.get(ANNOTATION), "output_qspec", None) is not None


def fused_head(node: Node) -> Node:
    """Return the layer that the quantizer fused ``node`` with, such as the convolution before a ReLU, or ``node``."""
    while node.op == "call_function" and not reads_integers(node) and node.args and isinstance(node.args[0], Node):
        source = node.args[0]
        if source.op != "call_function" or writes_integers(source) or len(source.users) > 1:
            break
        if not (torchao_compat.is_annotated(source.meta.get(ANNOTATION)) or "batch_norm" in str(source.target)):
            break
        node = source
    return node


def _is_cast_to_float(node: Node) -> bool:
    is_cast = short_name(node) in ("to", "_to_copy") and is_tensor(node) and is_tensor(node.args[0])
    return is_cast and not node.all_input_nodes[0].meta["val"].is_floating_point()


def _remove_annotations(model: GraphModule, is_named: Callable[[Node], bool]) -> None:
    nodes = [node for node in model.graph.nodes if ANNOTATION in node.meta]
    # A fused pair is quantized as a whole or not at all.
    heads = {fused_head(node) for node in nodes if is_named(node)}
    in_float = {node for node in nodes if fused_head(node) in heads}
    # Some quantizers annotate the model's inputs, weights and outputs on their own, and casts of integers to float.
    sources = (node for node in nodes if node.op != "call_function" or _is_cast_to_float(node))
    in_float |= {node for node in sources if node.users and set(node.users) <= in_float}
    # Quantizing such an input would lose the NaN that the model checks for.
    in_float |= {
        node
        for node in nodes
        if node.op != "call_function" and any(map(stays_on_cpu, node.users)) and not is_stored(node)
    }
    removed: dict[Any, Any] = {}
    for node in nodes:
        annotation = node.meta[ANNOTATION]
        for source in list(annotation.input_qspec_map):
            if node in in_float or (node.op == "output" and source in in_float):
                removed[source, node] = annotation.input_qspec_map.pop(source)
        if node in in_float:
            removed[node] = node.meta.pop(ANNOTATION).output_qspec

    def resolved(place: Any, spec: Any) -> Any:
        """Return ``spec``. If it shares the range of a node that is now float, ``place`` takes over that range."""
        while isinstance(spec, pt2e.SharedQuantizationSpec) and (shared := spec.edge_or_node) in removed:
            spec, removed[shared] = removed[shared], pt2e.SharedQuantizationSpec(place)
        return spec

    for node in (node for node in nodes if node not in in_float):
        annotation = node.meta[ANNOTATION]
        for source, spec in annotation.input_qspec_map.items():
            annotation.input_qspec_map[source] = resolved((source, node), spec)
        annotation.output_qspec = resolved(node, annotation.output_qspec)
