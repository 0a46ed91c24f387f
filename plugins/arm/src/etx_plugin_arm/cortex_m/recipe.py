"""Build a recipe for a Cortex-M core."""

from __future__ import annotations

import functools
from typing import Any

from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.exir import ExecutorchBackendConfig
from torch.fx import GraphModule

import etx
from etx_plugin_arm import _compat
from etx_plugin_arm.cortex_m import kernels
from etx_plugin_arm.quantization import spelling


class Quantizer(CortexMQuantizer):
    def __init__(self) -> None:
        # Otherwise it takes a convolution only if the user's example is channels last.
        super().__init__(use_explicit_layout=True)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        spelling.normalize(model)
        return super().transform_for_annotation(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        for node in model.graph.nodes:
            if "quantization_annotation" not in node.meta:  # The core may have taken it off since.
                _compat.mark_as_float(node)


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
