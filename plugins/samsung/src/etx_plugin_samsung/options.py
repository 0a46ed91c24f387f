"""The options of the recipes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

import etx

_CHIPSETS = {"e9955": "E9955", "exynos2500": "E9955", "e9965": "E9965", "exynos2600": "E9965"}
DEVICE_FORM = re.compile(r"adb(:\S(.*\S)?)?|devicefarm(-cli)?")


class DeviceOptions(etx.Options):
    device: str | None = Field(
        None, description="Verify on a phone: adb, adb:SERIAL or devicefarm. For enn, also ETX_SAMSUNG_DEVICE."
    )
    executor_runner: Path | None = Field(
        None, description="enn_executor_runner, built for Android. Also ETX_SAMSUNG_RUNNER."
    )
    device_timeout: float = Field(120, gt=0, description="Seconds to wait for each command on the device.")

    @field_validator("device")
    @classmethod
    def _names_a_bridge(cls, device: str | None) -> str | None:
        if device is not None and not DEVICE_FORM.fullmatch(device):
            raise ValueError("expected adb, adb:SERIAL or devicefarm")
        return device


class PreviewOptions(DeviceOptions):
    per_channel: bool = Field(
        True,
        description="A scale for each output channel of a weight, not one for all.",
        json_schema_extra={"search": [True, False]},
    )
    qat: bool = Field(False, description="Train with simulated quantization; needs --train or train=.")


class EnnOptions(DeviceOptions):
    chipset: str = Field("E9955", description="E9955 (Exynos 2500) or E9965 (Exynos 2600).")
    perf_mode: Literal["default", "high_performance"] = Field("default", description="The NPU's performance mode.")
    native_dir: Path | None = Field(
        None, description="The folder of the two modules built against the SDK. Also ETX_SAMSUNG_NATIVE_DIR."
    )

    @field_validator("chipset", mode="before")
    @classmethod
    def _is_known(cls, chipset: Any) -> str:
        name = re.sub(r"[\s_-]", "", str(chipset)).lower()
        found = next((_CHIPSETS[key] for key in (name, f"exynos{name}") if key in _CHIPSETS), None)
        if found is None:
            raise ValueError("choose from E9955, E9965, Exynos 2500 and Exynos 2600")
        return found

    @field_validator("perf_mode", mode="before")
    @classmethod
    def _in_any_case(cls, mode: Any) -> Any:
        return re.sub(r"[\s-]", "_", str(getattr(mode, "name", mode))).lower()


class A8W8Options(EnnOptions, PreviewOptions):
    pass
