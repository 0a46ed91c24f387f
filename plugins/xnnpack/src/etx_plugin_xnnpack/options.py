"""The options of the recipes."""

from __future__ import annotations

from typing import Literal

import pydantic

import etx
from etx_plugin_xnnpack import costs

# Each with the feature that marks it, the newest first.
_CLASSES = {"avx512": "avx512_f", "avx2": "avx2", "armv9": "sme", "cortex-a76": "dot", "cortex-a53": "neon"}
_CACHE_BITS = "Bits of a key-value cache, in the recipes that do not calibrate. With 8, the keys keep 16."
_INT8_BUDGET = "The share by which common/gptq may grow the int4 weights, to give the worst layers int8."


class FloatOptions(etx.Options):
    cpu: Literal["any", "cortex-a53", "cortex-a76", "armv9", "avx2", "avx512", "host"] = pydantic.Field(
        "any", description="The class of processor to be fastest on; any is for phones. The program runs on all."
    )

    @pydantic.field_validator("cpu")
    @classmethod
    def _by_its_class(cls, cpu: str) -> str:
        """So that the manifest and the cache have what the program was made for."""
        if cpu != "host":
            return cpu
        import torch

        has = torch.cpu.get_capabilities()
        return next((name for name, feature in _CLASSES.items() if has.get(feature)), "any")


class HalfOptions(FloatOptions):
    pass


class QuantizedOptions(FloatOptions):
    quantize_embeddings: bool = pydantic.Field(True, description="Store embedding tables as int8.")
    cache_bits: Literal[8, 16, 32] = pydantic.Field(32, description=_CACHE_BITS)


class Pt2eOptions(QuantizedOptions):
    qat: bool = pydantic.Field(False, description="Train with simulated quantization; needs --train or train=.")


class Int4Options(QuantizedOptions):
    int8_budget: float = pydantic.Field(0.025, ge=0, le=1, description=_INT8_BUDGET)


class RotatedOptions(QuantizedOptions):
    cache_bits: Literal[8, 16, 32] = pydantic.Field(8, description=_CACHE_BITS)
    int8_budget: float = pydantic.Field(0.15, ge=0, le=1, description=_INT8_BUDGET)

    @property
    def float_cost(self) -> float:
        """What a float product costs on ``cpu``, in products with a 4-bit weight. ``common/rotate`` reads it."""
        return max(row.matrix / row.int4 for row in costs.rows(self))


class Int4PerChannelOptions(Int4Options, Pt2eOptions):
    pass


class GroupedOptions(Int4Options):
    group_size: int = pydantic.Field(
        32,
        description="Weights that share one scale: 32, 64, 96, 128, and so on.",
        json_schema_extra={"search": [32, 64, 128]},
    )

    tied_bits: int = pydantic.Field(
        8,
        description="Bits, 4 or 8, of an output layer that shares the embedding table, and so of that table.",
        json_schema_extra={"search": [4, 8]},
    )

    @pydantic.field_validator("tied_bits")
    @classmethod
    def _has_a_kernel(cls, bits: int) -> int:
        if bits not in (4, 8):
            raise ValueError("it must be 4 or 8")
        return bits

    @pydantic.field_validator("group_size")
    @classmethod
    def _fits_the_kernels(cls, size: int) -> int:
        if size <= 0 or size % 32:
            raise ValueError("XNNPACK needs a positive multiple of 32")
        return size
