"""Whether a build of ``enn_executor_runner`` has what a program calls.

Every build has the ENN backend and the portable kernels. Any other registers under a name, which is then in the file.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

_ALWAYS = ("EnnBackend", "aten::", "dim_order_ops::", "executorch_prim::")
QUANTIZED = "quantized_decomposed::quantize_per_tensor.out"
REMEDY = "Build it with -DEXECUTORCH_BUILD_KERNELS_QUANTIZED=ON, and link it with quantized_ops_lib."


def missing(executable: Path, names: Iterable[str]) -> list[str]:
    content = executable.read_bytes()
    return sorted({name for name in names if not name.startswith(_ALWAYS) and name.encode() not in content})
