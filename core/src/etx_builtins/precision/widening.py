"""Ask a backend's quantizer for more bits. That keeps a node on the backend, where float would move it to the CPU.

A quantizer offers this with a method ``widen(node)``. It marks the node for the next annotation, and returns whether
the node gains any bits by that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from etx.job.method import Method
from etx.job.plan import Plan

# A value of ``Method.precise``. Calibration turns it into the quantizer's own mark.
WIDE = "wide"
# Under this key, ``context.state`` has the names of nodes that should be widened before calibration starts.
WANTED = "precision/widen"


def is_offered(plan: Plan) -> bool:
    recipe = plan.recipe.quantization_recipe
    return any(hasattr(quantizer, "widen") for quantizer in (recipe and recipe.quantizers) or ())


def widen(nodes: Iterable[Node], plan: Plan) -> set[Node]:
    """Mark the nodes, and return those that gain bits."""
    recipe = plan.recipe.quantization_recipe
    able = [quantizer for quantizer in (recipe and recipe.quantizers) or () if hasattr(quantizer, "widen")]
    return {node for node in nodes for quantizer in able if node.op == "call_function" and quantizer.widen(node)}


def widen_by_name(method: Method, names: Collection[str], plan: Plan) -> set[Node]:
    """Mark nodes in the method's own graph, from which each annotated graph is made."""
    return widen((node for node in method.program.graph.nodes if node.name in names), plan)
