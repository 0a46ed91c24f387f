"""Forecast which operators cannot run on the Neural Engine, by the rules that Apple gives in coremltools.

Apple publishes no list of what the Neural Engine runs, and Core ML decides on the device. docs/coreml.md has each
source.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

from torch.fx import Node

from etx.graph import module_name, op_name
from etx_plugin_coreml import _compat
from etx_plugin_coreml._compat import types
from etx_plugin_coreml.lowering import nodes
from etx_plugin_coreml.lowering.translation import Subgraph
from etx_plugin_coreml.options import Options

_RANGES = "a size is declared as a range"
_MOST_MODULES_SHOWN = 3


class Forecast:
    """This gathers, over all partitions, the model's operators that a rule bars."""

    def __init__(self, options: Options, is_float16: bool) -> None:
        self.operators = 0
        self._options, self._is_float16 = options, is_float16
        self._barred: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)

    def add(self, graph: Subgraph, function: _compat.Function) -> None:
        """Add a partition, whose ``function`` is as it will be saved."""
        reasons: dict[str, str] = {}
        for operation in function.operations:
            if reason := _reason(operation):
                reasons.setdefault(_compat.origin(operation), reason)
        for node in filter(_is_operator, graph.calls):
            self.operators += 1
            if reason := self._reason_for_all(graph) or reasons.get(node.name):
                self._barred[reason].append((op_name(node), module_name(node)))

    def _reason_for_all(self, graph: Subgraph) -> str | None:
        if self._options.compute_units in ("cpu_only", "cpu_and_gpu"):
            return "compute_units leaves it out"
        if not self._is_float16:
            return "it is in float32"
        is_dynamic = any(not isinstance(size, int) for shape in graph.input_shapes for size in shape)
        return _RANGES if is_dynamic and self._options.shapes == "range" else None

    def report(self) -> dict[str, Any]:
        """Return the manifest's ``backend.neural_engine``."""
        barred = [
            {
                "reason": reason,
                "count": len(found),
                "ops": sorted({name for name, _ in found}),
                "modules": list(dict.fromkeys(module for _, module in found)),
            }
            for reason, found in sorted(self._barred.items(), key=lambda item: -len(item[1]))
        ]
        return {"operators": self.operators, "barred": barred}

    def summary(self) -> str:
        if not (barred := self.report()["barred"]):
            return "Forecast: none of Apple's rules bars an operator from the Neural Engine."
        causes = []
        for item in barred:
            more = len(item["modules"]) - _MOST_MODULES_SHOWN
            places = ", ".join(item["modules"][:_MOST_MODULES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            causes.append(f"{item['count']} because {item['reason']} (in {places})")
        count = sum(item["count"] for item in barred)
        advice = " Try -O shapes=enumerated." if _RANGES in self._barred else ""
        return (
            f"Forecast: {count} of Core ML's {self.operators} operators cannot run on the Neural Engine: "
            f"{'; '.join(causes)}.{advice}"
        )


def _is_operator(node: Node) -> bool:
    return node.target is not operator.getitem and not nodes.is_size(node)


def _reason(operation: Any) -> str | None:
    """A cast is not judged, since Core ML converts a tensor as it moves between processors."""
    name = operation.op_type
    if name.startswith("const") or name == "cast" or not operation.outputs:
        return None
    if name.startswith("scatter"):
        return "it scatters"
    if name == "reshape" and operation.shape.val is None:
        return "it reshapes to computed sizes"
    if operation.outputs[0].dtype == types.fp32:
        return "it is in float32"
    return "it gives 32-bit integers" if operation.outputs[0].dtype == types.int32 else None
