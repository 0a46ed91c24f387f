"""This module has the chips that can be compiled for, and the options of the recipes."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from pydantic import Field, field_validator

import etx


class Soc(NamedTuple):
    """A chip's NPU has a version of the Hexagon architecture, and may lack float16."""

    arch: int
    has_float16: bool = True

    @property
    def has_blocks(self) -> bool:
        """Tell whether a weight can have a scale for each block of a row."""
        return self.arch >= 69

    @property
    def multiplies_16_bits(self) -> bool:
        """Tell whether both operands of a matrix product can have 16 bits."""
        return self.arch >= 73


SOCS = {
    **dict.fromkeys(["SM8350", "QCM6490"], Soc(68, has_float16=False)),
    "SA8295": Soc(68),
    **dict.fromkeys(["SM8450", "SM8475", "SXR2230P"], Soc(69)),
    **dict.fromkeys(["SM8550", "SC8380XP", "QCS9100", "SA8255"], Soc(73)),
    **dict.fromkeys(["SM7675", "SM8635", "SSG2115P", "SSG2125P", "SXR1230P"], Soc(73, has_float16=False)),
    "SM8650": Soc(75),
    **dict.fromkeys(["SM8750", "SXR2330P"], Soc(79)),
    **dict.fromkeys(["SM8845", "SM8850", "SA8797"], Soc(81)),
    **dict.fromkeys(["SAR2230P", "SW6100"], Soc(81, has_float16=False)),
}


class Options(etx.Options):
    # A recipe that not every chip can run names the attribute of ``Soc`` that it needs, and that feature in words.
    needs: ClassVar[tuple[str, str] | None] = None

    soc: str = Field("SM8650", description="The chip to compile for, as `adb shell getprop ro.soc.model` prints it.")

    @field_validator("soc", mode="before")
    @classmethod
    def _can_run_the_recipe(cls, soc: Any) -> str:
        name = str(getattr(soc, "name", soc)).strip().upper()
        able = sorted(key for key, chip in SOCS.items() if not cls.needs or getattr(chip, cls.needs[0]))
        if name not in able:
            lack = f"the {name} has no {cls.needs[1]}; " if cls.needs and name in SOCS else ""
            raise ValueError(f"{lack}choose from {', '.join(able)}")
        return name


class Int8Options(Options):
    int16_budget: float = Field(
        0.25,
        ge=0,
        le=1,
        description="The share of the multiplications that may have 16-bit activations, where 8 bits lose most.",
        json_schema_extra={"search": [0, 0.25, 0.5]},
    )


class A16W4Options(Options):
    needs = "has_blocks", "weights in blocks"

    block_size: int = Field(
        32,
        gt=0,
        multiple_of=16,
        description="How many weights of a row share a scale. A linear whose width it does not divide stays in int8.",
        json_schema_extra={"search": [32, 64]},
    )


class Fp16Options(Options):
    needs = "has_float16", "float16"
