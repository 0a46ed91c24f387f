"""The options of the recipes. Those of Ethos-U are checked against the installed Vela."""

from __future__ import annotations

import shlex
import sys
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

import etx
from etx_plugin_arm.compilers import vela

_Texts = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]
Core = Literal["cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55", "cortex-m85"]
_QUANTIZED_IO = "Integer inputs and outputs; the manifest has their scales."
_BUDGET = "The most SRAM to use, planned buffers included, in bytes or as 512KiB."
_MACS = "Multiply-accumulates per cycle, as the NPU was built."
_SYSTEM = "A System_Config section of Vela's configuration."
_MEMORY = "A Memory_Mode section of Vela's configuration."


def _words(text: str) -> list[str]:
    """On Windows, a backslash is part of a path and escapes nothing."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if sys.platform == "win32" else lexer.escape
    return list(lexer)


def _in_bytes(size: Any) -> Any:
    if not isinstance(size, str):
        return size
    try:
        return etx.parse_size(size)
    except etx.UsageError:
        raise ValueError("expected bytes without separators, or a number and KiB, MiB, kB or MB") from None


class CortexMOptions(etx.Options):
    quantized_io: bool = Field(False, description=_QUANTIZED_IO)
    sram_budget: int | None = Field(None, gt=0, description=_BUDGET)

    _budget_in_bytes = field_validator("sram_budget", mode="before")(_in_bytes)


class QuantizedOptions(etx.Options):
    int16_modules: _Texts = Field(
        (),
        description="Globs of modules that get 16-bit activations, such as head.*",
        json_schema_extra={"promotes": True},
    )
    quantized_io: bool = Field(False, description=_QUANTIZED_IO)


class EthosUOptions(QuantizedOptions):
    family: ClassVar[str]

    macs: int
    system_config: str
    memory_mode: str
    config_ini: str | None = Field(None, description="Your own Vela configuration file, in place of Arm's.")
    optimise: Literal["Performance", "Size"] | None = Field(
        None, description="Vela's goal. Unset, it is Performance, unless only Size meets sram_budget."
    )
    sram_budget: int | None = Field(None, gt=0, description=_BUDGET)
    extra_flags: _Texts = Field((), description="More flags for Vela.")
    core: Core | None = Field(
        None, description="The Cortex-M beside the NPU, to run what is left to it in int8. It ties the program to that."
    )

    _budget_in_bytes = field_validator("sram_budget", mode="before")(_in_bytes)

    @field_validator("macs")
    @classmethod
    def _is_built(cls, macs: int) -> int:
        if macs not in (built := vela.mac_counts(cls.family)):
            raise ValueError(f"Vela knows {cls.family} with {', '.join(map(str, built))} MACs")
        return macs

    @field_validator("config_ini", mode="before")
    @classmethod
    def _as_text(cls, path: Any) -> Any:
        return path.__fspath__() if hasattr(path, "__fspath__") else path

    @field_validator("optimise", mode="before")
    @classmethod
    def _in_any_case(cls, goal: Any) -> Any:
        return goal.capitalize() if isinstance(goal, str) else goal

    @field_validator("extra_flags")
    @classmethod
    def _are_velas(cls, items: tuple[str, ...]) -> tuple[str, ...]:
        flags = tuple(flag for item in items for flag in _words(item))
        vela.check_flags(flags)
        return flags

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.sram_budget and any(flag.startswith("--arena") for flag in self.extra_flags):
            raise ValueError("sram_budget chooses Vela's arena size, so drop it from extra_flags")
        vela.check_configuration(self.family, self.config_ini, self.system_config, self.memory_mode)
        return self


# The defaults are those of ExecuTorch's recipes and example runner.
class U55Options(EthosUOptions):
    family = "ethos-u55"
    macs: int = Field(128, description=_MACS)
    system_config: str = Field("Ethos_U55_High_End_Embedded", description=_SYSTEM)
    memory_mode: str = Field("Shared_Sram", description=_MEMORY)


class U65Options(EthosUOptions):
    family = "ethos-u65"
    macs: int = Field(256, description=_MACS)
    system_config: str = Field("Ethos_U65_High_End", description=_SYSTEM)
    memory_mode: str = Field("Dedicated_Sram_384KB", description=_MEMORY)


class U85Options(EthosUOptions):
    family = "ethos-u85"
    macs: int = Field(256, description=_MACS)
    system_config: str = Field("Ethos_U85_SYS_DRAM_Mid", description=_SYSTEM)
    memory_mode: str = Field("Sram_Only", description=_MEMORY)
