"""Build a recipe for a Cortex-M core."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import ExecutorchBackendConfig
from torch.fx import GraphModule, Node

import etx
from etx.graph import written
from etx_plugin_arm import _compat
from etx_plugin_arm.cortex_m import kernels
from etx_plugin_arm.quantization import spelling


class Quantizer(CortexMQuantizer):
    def __init__(self) -> None:
        # Otherwise it takes a convolution only if the user's example is channels last.
        super().__init__(use_explicit_layout=True)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        spelling.normalize(model)
        changed = {source.target for node in model.graph.nodes for source in written(node) if source.op == "get_attr"}
        state = {name: buffer for name, buffer in model.named_buffers() if name in changed}
        return _with_state(super().transform_for_annotation(model), state)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        for node in model.graph.nodes:
            if "quantization_annotation" not in node.meta:  # The core may have taken it off since.
                _compat.mark_as_float(node)


def _with_state(model: GraphModule, state: dict[str, torch.Tensor]) -> GraphModule:
    """The quantizer's passes rename a buffer, once for each reader. A state would then be taken for a constant."""
    names = {id(buffer): name for name, buffer in state.items()}
    firsts: dict[str | None, Node] = {}
    for node in model.graph.find_nodes(op="get_attr"):
        if (name := names.get(id(operator.attrgetter(node.target)(model)))) in firsts:
            node.replace_all_uses_with(firsts[name])
            model.graph.erase_node(node)
        elif name:
            node.target, firsts[name] = name, node
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if id(buffer) in names and "." not in name:
            delattr(model, name)
    for name, buffer in state.items():
        owner, _, own_name = name.rpartition(".")
        if owner and owner not in dict(model.named_modules()):
            model.add_submodule(owner, torch.nn.Module())
        model.get_submodule(owner).register_buffer(own_name, buffer)
    model.recompile()
    return model


def create(core: str, options: Any) -> etx.ExportRecipe:
    return etx.ExportRecipe(
        quantization_recipe=etx.QuantizationRecipe(
            quantizers=[Quantizer()],
            quantized_io=options.quantized_io,
            remedy="An exported program must be given before run_decompositions.",
        ),
        lowering_recipe=etx.LoweringRecipe(
            edge_compile_config=cortex_m_edge_compile_config(),
            static_shapes=True,
            cpu_passes=[functools.partial(kernels.alone, core)],
            kernel_libraries=["cortex_m"],
        ),
        executorch_backend_config=ExecutorchBackendConfig(extract_delegate_segments=False),
    )
