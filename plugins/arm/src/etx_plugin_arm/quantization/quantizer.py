"""Arm's PT2E quantizer, taught the fused operator, 16-bit modules and the ranges that tables are fitted to."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from executorch.backends.arm.quantizer import (
    TOSAQuantizer,
    VgfQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from executorch.backends.arm.vgf import VgfCompileSpec
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import quantizer as pt2e

from etx.graph import check_globs, get_mark, in_modules, mark
from etx_plugin_arm import _compat
from etx_plugin_arm.quantization import pointwise, spelling

_ANNOTATION = "quantization_annotation"
_RANGE = "etx_arm_input_range"


def calibrated_range(node: Node) -> tuple[float, float] | None:
    """The lowest and highest value of the node's one input during calibration."""
    return get_mark(node, _RANGE)


class Quantizer(pt2e.Quantizer):
    def __init__(self, spec: Any, bits: int, int16_modules: Sequence[str]) -> None:
        super().__init__()
        self._globs = tuple(int16_modules)
        # Globs must match somewhere, not in every method.
        self._matched: set[str] = set()
        self._arm = (VgfQuantizer if isinstance(spec, VgfCompileSpec) else TOSAQuantizer)(spec)
        _compat.annotate_like_an_activation(self._arm, pointwise.OPERATOR)
        wide = get_symmetric_a16w8_quantization_config(is_per_channel=True)
        self._arm.set_global(wide if bits == 16 else get_symmetric_quantization_config(is_per_channel=True))
        if self._globs and bits != 16:
            _compat.configure_nodes(self._arm, self._in_int16_modules, wide)

    def _in_int16_modules(self, model: GraphModule) -> Iterator[Node]:
        return (node for node in model.graph.nodes if in_modules(node, self._globs))

    def match_globs(self, method: str, program: ExportedProgram) -> ExportedProgram:
        """To run before the named passes, which may fold away a whole module that a glob rightly names."""
        nodes = program.graph.nodes
        self._matched |= {glob for glob in self._globs if any(in_modules(node, [glob]) for node in nodes)}
        return program

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        check_globs("int16_modules:", [glob for glob in self._globs if glob not in self._matched], model.graph.nodes)
        spelling.normalize(model)
        with _compat.sparing_exact_nodes(model):
            return self._arm.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        model = self._arm.annotate(model)
        if self._globs:
            _widen_edges(model)
        return model

    def validate(self, model: GraphModule) -> None:
        """Arm checks only that an operator's inputs share a device, and in 1.5 it refuses a number among them."""

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        for node in model.graph.nodes:
            if _ANNOTATION not in node.meta:  # The core may have taken it off since.
                _compat.mark_as_float(node)
                if node.target is pointwise.OPERATOR:  # In float there is no table, and tracing gives the chain back.
                    node.target = pointwise.evaluate
        # A symmetric scale does not tell that an input is, say, never under 0.1, and a table can use that.
        for edge, observer in observers.items():
            if isinstance(edge, tuple) and len(edge[1].all_input_nodes) == 1 and observer.dtype == torch.int16:
                observer.register_forward_pre_hook(functools.partial(_widen_range, edge[1]))


def _widen_edges(model: GraphModule) -> None:
    """The model's inputs and outputs get the global 8 bits, which would undo a 16-bit module beside them."""
    for node in model.graph.find_nodes(op="placeholder"):
        wanted = [user.meta[_ANNOTATION].input_qspec_map.get(node) for user in node.users if _ANNOTATION in user.meta]
        wide = [spec for spec in wanted if getattr(spec, "dtype", None) == torch.int16]
        if wide and _ANNOTATION in node.meta:
            node.meta[_ANNOTATION].output_qspec = wide[0]
    output = model.graph.output_node()
    for source in output.all_input_nodes if _ANNOTATION in output.meta else ():
        if getattr(source.meta.get(_ANNOTATION), "output_qspec", None):
            output.meta[_ANNOTATION].input_qspec_map.pop(source, None)


def _widen_range(node: Node, _observer: Any, inputs: tuple[torch.Tensor]) -> None:
    if inputs[0].numel():
        values = [*(calibrated_range(node) or ()), *map(float, inputs[0].aminmax())]
        mark(node, _RANGE, (min(values), max(values)))
