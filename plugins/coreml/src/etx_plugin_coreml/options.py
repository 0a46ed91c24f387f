"""These are the options of the recipes."""

from __future__ import annotations

from typing import ClassVar, Literal

import pydantic

import etx

# Each iOS release that added operators to Core ML, with the macOS release that has the same ones.
MACOS = {15: 12, 16: 13, 17: 14, 18: 15, 26: 26}
# From this release on, Core ML has state, int4, and enumerated shapes for more than one input.
IOS_18 = 18
# This is the oldest iOS that ExecuTorch's own package supports.
DEFAULT_TARGET = 17
_TABLES = "Store embedding tables as int8. A table that is also a layer's weight always is."
_TARGET = "The oldest iOS that must run the program: 15, 16, 17, 18 or 26."


class Options(etx.Options):
    oldest_target: ClassVar[int] = min(MACOS)

    target: int = pydantic.Field(DEFAULT_TARGET, description=_TARGET)
    compute_units: Literal["all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"] = pydantic.Field(
        "all", description="The processors among which Core ML may choose. ne is the Neural Engine."
    )
    shapes: Literal["range", "enumerated"] = pydantic.Field(
        "range",
        description="How dynamic sizes are declared. The Neural Engine wants them enumerated, which allows up to 128.",
    )

    @pydantic.field_validator("target")
    @classmethod
    def _check_target(cls, target: int) -> int:
        usable = [release for release in MACOS if release >= cls.oldest_target]
        if target not in usable:
            cause = f"iOS {target} cannot read this recipe's weights" if target in MACOS else "it is not a target"
            raise ValueError(f"{cause}; choose {', '.join(map(str, usable[:-1]))} or {usable[-1]}")
        return target


class Int8Options(Options):
    oldest_target = 16

    quantize_embeddings: bool = pydantic.Field(False, description=_TABLES)


class Int4Options(Int8Options):
    oldest_target = IOS_18

    target: int = pydantic.Field(IOS_18, description="The oldest iOS that must run the program: 18 or 26.")
    quantize_embeddings: bool = pydantic.Field(True, description=_TABLES)
    group_size: int | None = pydantic.Field(
        None,
        ge=0,
        description="How many weights share a scale, or 0 for a whole row, as Apple advises for the Neural Engine. "
        "The default is 32, or 16 if linears hold under a tenth of the weights.",
        json_schema_extra={"search": [32, 64, 0]},
    )
    int8_budget: float = pydantic.Field(
        0.025, ge=0, le=1, description="How much the int4 weights may grow, to keep single layers in int8."
    )
