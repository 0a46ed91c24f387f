"""Build the recipes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from executorch.backends.xnnpack.utils import configs

import etx
from etx_plugin_xnnpack import _compat
from etx_plugin_xnnpack.layouts import merge_transposes
from etx_plugin_xnnpack.partitioner import Partitioner
from etx_plugin_xnnpack.workarounds import backend_passes, casts, dynamic_slices, halves, means, weight_cache

# The graph's inputs and outputs are float32, so the default floor would be that of float32.
_HALF_FLOOR_DB = 25
_LINEARS_ONLY = "int4 applies to linear layers only. Use xnnpack/int8-static for convolutions."


def _int8(options: Any, *, dynamic: bool, per_channel: bool) -> etx.QuantizationRecipe:
    from etx_plugin_xnnpack.quantizer import Quantizer, ResidualQuantizer

    first = [] if dynamic else [ResidualQuantizer(qat=options.qat)]
    return etx.QuantizationRecipe(
        quantizers=[*first, Quantizer(dynamic=dynamic, per_channel=per_channel, qat=options.qat)],
        is_qat=options.qat,
        remedy=("Use xnnpack/int8-static for convolutions. " if dynamic else "Use xnnpack/fp32. ")
        + "An exported program must be given before run_decompositions.",
    )


def _int4_per_channel(options: Any) -> etx.QuantizationRecipe:
    """Not torchao's source transform: ExecuTorch lowers that as one group a row, which needs a width of 32n."""
    from etx_plugin_xnnpack.quantizer import Quantizer

    qat = getattr(options, "qat", False)
    quantizers = [Quantizer(dynamic=True, per_channel=True, qat=qat, linear_bits=bits) for bits in (4, 8)]
    return etx.QuantizationRecipe(quantizers=quantizers, is_qat=qat, remedy=_LINEARS_ONLY)


def _int4_grouped(options: Any) -> etx.QuantizationRecipe:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup

    def takes(layer: torch.nn.Module, name: str) -> bool:
        if not isinstance(layer, torch.nn.Linear):
            return False
        width = layer.weight.shape[1]
        if width % options.group_size:
            fitting = ", ".join(str(size) for size in range(32, width + 1, 32) if width % size == 0)
            raise etx.UsageError(
                f"group_size {options.group_size} does not divide the {width} input features of the layer "
                f"{name or '(model)'}.",
                (f"That layer takes a group_size of {fitting}. " if fitting else "")
                + "xnnpack/int4-per-channel takes any width.",
                code="bad-option",
            )
        return True

    int4 = torch.int4  # type: ignore[attr-defined]
    config = Int8DynamicActivationIntxWeightConfig(weight_dtype=int4, weight_granularity=PerGroup(options.group_size))
    return etx.QuantizationRecipe(
        ao_quantization_configs=[etx.AOQuantizationConfig(config, takes)], remedy=_LINEARS_ONLY
    )


_QUANTIZATION: dict[str, Callable[[Any], etx.QuantizationRecipe | None]] = {
    "fp32": lambda options: None,
    "fp16": lambda options: None,
    "int8-dynamic": functools.partial(_int8, dynamic=True, per_channel=True),
    "int8-static": functools.partial(_int8, dynamic=False, per_channel=True),
    "int8-static-per-tensor": functools.partial(_int8, dynamic=False, per_channel=False),
    "int4": _int4_per_channel,
    "int4-per-channel": _int4_per_channel,
    "int4-grouped": _int4_grouped,
}


def _scope(context: etx.Context) -> AbstractContextManager[None]:
    merges = "xnnpack/transposes" in context.passes

    def start(program: Any) -> None:
        means.rename(program)
        casts.rename(program)

    def finish(graph: Any, store: Any) -> None:
        if merges:
            merge_transposes(graph)
        weight_cache.name_by_use(graph, store)
        weight_cache.partitions(context).append(graph)

    visitors = {item.target: item for item in (dynamic_slices.Visitor, casts.Visitor, halves.Visitor, means.Visitor)}
    return _compat.lowering(start, backend_passes.replacements(merges) | visitors, finish)


def create(name: str, options: etx.Options) -> etx.ExportRecipe:
    return etx.ExportRecipe(
        quantization_recipe=_QUANTIZATION[name](options),
        lowering_recipe=etx.LoweringRecipe(
            # Every precision stays on: narrowing them leaves the float operators of a quantized model behind.
            partitioners=[Partitioner()],
            edge_compile_config=configs.get_xnnpack_edge_compile_config(),
            converts_in_blocks=True,
            scope=_scope,
            suggests_cpu_recipe=False,
        ),
        executorch_backend_config=configs.get_xnnpack_executorch_backend_config(),
        min_sqnr=_HALF_FLOOR_DB if name == "fp16" else None,
    )
