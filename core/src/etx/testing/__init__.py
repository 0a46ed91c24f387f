"""Step a module through a recipe, and check each stage, or check one pass. It needs no test framework.

Names follow ExecuTorch's own harness, so that tests move over by changing an import.
"""

from etx.testing.passes import check_pass
from etx.testing.stages import (
    Export,
    Partition,
    Quantize,
    RunPasses,
    Serialize,
    Stage,
    StageType,
    ToEdge,
    ToEdgeTransformAndLower,
    ToExecutorch,
)
from etx.testing.tester import Tester

__all__ = [
    "Export",
    "Partition",
    "Quantize",
    "RunPasses",
    "Serialize",
    "Stage",
    "StageType",
    "Tester",
    "ToEdge",
    "ToEdgeTransformAndLower",
    "ToExecutorch",
    "check_pass",
]
