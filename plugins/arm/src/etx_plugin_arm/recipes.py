"""Build the recipes."""

from __future__ import annotations

import functools
from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.vgf import VgfCompileSpec
from executorch.exir import ExecutorchBackendConfig

import etx
from etx_plugin_arm import lowering, partitioner
from etx_plugin_arm.cortex_m import kernels
from etx_plugin_arm.passes import clamps, stable_forms
from etx_plugin_arm.quantization.quantizer import Quantizer
from etx_plugin_arm.targets import Target


def create(target: Target, options: Any) -> etx.ExportRecipe:
    spec = _compile_spec(target, options)
    quantization, first_passes = None, []
    if target.bits:
        quantizer = Quantizer(spec, target.bits, options.int16_modules)
        first_passes = [quantizer.match_globs] if options.int16_modules else []
        quantization = etx.QuantizationRecipe(
            quantizers=[quantizer],
            quantized_io=options.quantized_io,
            remedy="An exported program must be given before run_decompositions.",
        )
    return etx.ExportRecipe(
        quantization_recipe=quantization,
        pre_edge_transform_passes=[*first_passes, stable_forms.use_stable_forms],
        lowering_recipe=etx.LoweringRecipe(
            partitioners=[partitioner.create(target.kind, spec)],
            edge_transform_passes=[clamps.keep_needed_clamps] if target.bits else None,
            check_ir_validity=False,
            static_shapes=True,
            # XNNPACK needs an operating system, which the CPU beside an Ethos-U lacks.
            suggests_cpu_recipe="xnnpack/fp32" if target.kind == "vgf" else target.kind != "ethos-u",
            cpu_passes=[functools.partial(kernels.beside_the_npu, core)]
            if (core := target.core_with(options))
            else None,
            scope=functools.partial(lowering.scope, target, options),
        ),
        # Arm's runtime reads its payload in place, so it is not moved to a segment.
        executorch_backend_config=ExecutorchBackendConfig(extract_delegate_segments=False, passes=_boundary(target)),
    )


def _compile_spec(target: Target, options: Any) -> Any:
    if target.kind == "ethos-u":
        # The user's configuration and flags go to Vela directly: here they would be split at spaces.
        return EthosUCompileSpec(f"{options.family}-{options.macs}", options.system_config, options.memory_mode)
    profile = "FP" if not target.bits else "INT+int16" if target.bits == 16 or options.int16_modules else "INT"
    return (VgfCompileSpec if target.kind == "vgf" else TosaCompileSpec)(f"TOSA-1.0+{profile}")


def _boundary(target: Target) -> list[Any]:
    """A microcontroller's runtime converts to and from integers with the Cortex-M kernels."""
    if not target.bits or target.kind == "vgf":
        return []
    from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass

    return [ReplaceQuantNodesPass()]
