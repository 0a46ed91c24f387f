"""Build the recipes."""

from __future__ import annotations

import warnings
from typing import Any

from executorch.backends.samsung.quantizer import Precision
from executorch.backends.samsung.serialization import compile_options

import etx
from etx_plugin_samsung.enn import native
from etx_plugin_samsung.quantizer import Quantizer

# What a float32 graph can be expected to keep when the NPU runs it in float16.
_HALF_FLOOR_DB = 25.0


def _quantization(options: Any, fold: bool) -> etx.QuantizationRecipe:
    quantizer = Quantizer()
    quantizer.setup_quant_params(Precision.A8W8, options.per_channel, options.qat)
    remedy = "An exported program must be given before run_decompositions."
    return etx.QuantizationRecipe(quantizers=[quantizer], is_qat=options.qat, fold_quantize=fold, remedy=remedy)


def preview(options: Any) -> etx.ExportRecipe:
    from etx_plugin_samsung import host

    return etx.ExportRecipe(
        # Unfolded, as ENN wants them, per-channel weights abort the host's runtime. The numbers are the same.
        quantization_recipe=_quantization(options, fold=True),
        lowering_recipe=host.lowering(on_phone=bool(options.device)),
    )


def enn(options: Any) -> etx.ExportRecipe:
    native.load(options.native_dir)
    from executorch.backends.samsung.utils.export_utils import get_edge_compile_config

    from etx_plugin_samsung.enn.partitioner import Partitioner

    with warnings.catch_warnings(action="ignore"):  # That performance modes are experimental.
        mode = compile_options.PerformanceMode[options.perf_mode.upper()]
        partitioner = Partitioner([compile_options.gen_samsung_backend_compile_spec(options.chipset, mode)])
    is_quantized = hasattr(options, "qat")
    return etx.ExportRecipe(
        quantization_recipe=_quantization(options, fold=False) if is_quantized else None,
        lowering_recipe=etx.LoweringRecipe(
            partitioners=[partitioner],
            edge_compile_config=get_edge_compile_config(),
            static_shapes=True,
            scope=partitioner.reporting_to,
        ),
        min_sqnr=None if is_quantized else _HALF_FLOOR_DB,
    )
