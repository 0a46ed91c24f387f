"""Test a module at each stage of a recipe, or test one pass. No test framework is needed.

The names follow ExecuTorch's own harness, so that a test moves over by changing its import.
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
