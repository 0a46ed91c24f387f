"""Count the work that stays on portable kernels and what a CPU recipe has done, and add both to the manifest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.builder import needs_own_kernel
from etx.graph.nodes import is_float, shape
from etx.job.method import PassReport
from etx.job.plan import Plan
from etx.pipeline import report
from etx.program.artifact import ExportResult
from etx_builtins.cpu_recipe.stretches import computes

# Portable kernels are tens of times slower than a backend, so this share of the work takes most of the time.
_LARGE_SHARE = 0.05
_KEY = "cpu_recipe/account"


@dataclass
class Account:
    """An account covers one attempt at lowering. Work is counted only if it could lead to a suggestion."""

    delegated_work: int = 0
    portable_work: int = 0
    # These count elements: the first recipe's integer weights that the CPU recipe took, and its own.
    widened_weights: int = 0
    quantized_weights: int = 0
    total_weights: int = 0
    partitions: int = 0
    reports: list[PassReport] = field(default_factory=list)

    @classmethod
    def start(cls, plan: Plan) -> Account:
        plan.context.state.pop(_KEY, None)
        return cls.of(plan)

    @classmethod
    def of(cls, plan: Plan) -> Account:
        return plan.context.state.setdefault(_KEY, cls())

    def add_work(self, program: ExportedProgram) -> None:
        self.portable_work += _work(program)
        self.delegated_work += sum(
            _work(partition.original_module) for partition in get_lowered_backend_modules(program.graph_module)
        )

    def added_to(self, result: ExportResult, plan: Plan) -> ExportResult:
        manifest, notes = dict(result.manifest), self._suggestion(plan)
        if second := plan.cpu_plan:
            name, plugins = second.context.recipe, second.plugins.chosen
            notes = [] if self.partitions else [f"Nothing was left that {name} takes."]
            notes += second.context.notes
            manifest["cpu_recipe"] = name
            manifest["versions"] = manifest["versions"] | {plugin.distribution: plugin.version for plugin in plugins}
            if self.reports:
                manifest["cpu_passes"] = report.passes(list({item.name: 0 for item in self.reports}), self.reports)
            change = (self.quantized_weights - self.widened_weights) / max(self.total_weights, 1)
            share = min(max(manifest["quantization"]["weight_share"] + change, 0.0), 1.0)
            manifest["quantization"] = manifest["quantization"] | {"weight_share": round(share, 4)}
        manifest["notes"] = list(dict.fromkeys([*manifest["notes"], *notes]))
        return replace(result, manifest=manifest)

    def _suggestion(self, plan: Plan) -> list[str]:
        share = self.portable_work / (self.portable_work + self.delegated_work or 1)
        if share < _LARGE_SHARE:
            return []
        name = plan.recipe.lowering_recipe and plan.recipe.lowering_recipe.suggests_cpu_recipe
        advice = f"--cpu-recipe {name}" if isinstance(name, str) else "--cpu-recipe, with a recipe for the CPU,"
        return [f"About {share:.0%} of the arithmetic runs on slow portable kernels. {advice} gives it to a backend."]


def _work(program: ExportedProgram) -> int:
    """Count the multiplications of the layers, and one for each float that another operator computes."""
    nodes = [node for node in program.graph.nodes if is_float(node) and computes(node) and not needs_own_kernel(node)]
    return programs.products(program) + sum(math.prod(map(torch_compat.typical_size, shape(node))) for node in nodes)
