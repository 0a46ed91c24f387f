"""The table of recipes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import etx
from etx_plugin_arm.emulation.runner import BACKEND as VGF_BACKEND
from etx_plugin_arm.options import Core, CortexMOptions, QuantizedOptions, U55Options, U65Options, U85Options

Kind = Literal["tosa", "ethos-u", "vgf", "cortex-m"]
BACKENDS = {"tosa": "TOSABackend", "ethos-u": "EthosUBackend", "vgf": VGF_BACKEND}


@dataclass(frozen=True)
class Target:
    """``bits`` is the width of the activations, or None for float. The aliases are ExecuTorch's names."""

    kind: Kind
    bits: int | None
    options: type[etx.Options]
    summary: str
    aliases: tuple[str, ...] = ()
    core: Core | None = None

    def core_with(self, options: etx.Options) -> Core | None:
        """The Cortex-M whose kernels the program calls, if any."""
        return self.core or getattr(options, "core", None)


_A16W8 = "int8 weights, int16 activations"

TARGETS = {
    "tosa-fp32": Target("tosa", None, etx.Options, "TOSA 1.0, float32", ("arm_tosa_fp",)),
    "tosa-int8": Target("tosa", 8, QuantizedOptions, "TOSA 1.0, int8", ("arm_tosa_int8",)),
    "tosa-a16w8": Target("tosa", 16, QuantizedOptions, f"TOSA 1.0, {_A16W8}", ("arm_tosa_a16w8",)),
    "ethos-u55-int8": Target("ethos-u", 8, U55Options, "Ethos-U55 NPU, int8", ("arm_ethos_u55_int8",)),
    "ethos-u65-int8": Target("ethos-u", 8, U65Options, "Ethos-U65 NPU, int8", ("arm_ethos_u65_int8",)),
    "ethos-u85-int8": Target("ethos-u", 8, U85Options, "Ethos-U85 NPU, int8", ("arm_ethos_u85_int8",)),
    "ethos-u55-a16w8": Target("ethos-u", 16, U55Options, f"Ethos-U55 NPU, {_A16W8}"),
    "ethos-u85-a16w8": Target("ethos-u", 16, U85Options, f"Ethos-U85 NPU, {_A16W8}"),
    "vgf-fp32": Target("vgf", None, etx.Options, "Vulkan graph format, float32", ("arm_vgf_fp",)),
    "vgf-int8": Target("vgf", 8, QuantizedOptions, "Vulkan graph format, int8", ("arm_vgf_int8",)),
    **{
        f"{core}-int8": Target("cortex-m", 8, CortexMOptions, f"{core.title()} with CMSIS-NN, int8", core=core)
        for core in get_args(Core)
    },
}
