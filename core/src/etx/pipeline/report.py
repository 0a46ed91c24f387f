"""Gather what an export found into its manifest."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from etx import manifest as manifests
from etx import versions
from etx.errors import ExportError, boundary
from etx.job import Job
from etx.options import options_to_json
from etx.pipeline import weights
from etx.pipeline.method import Method
from etx.pipeline.serialize import Serialized


def quantization(job: Job, methods: Sequence[Method]) -> dict[str, Any]:
    """The manifest's section. A recipe that should quantize and did not is an error, not a float program."""
    counts = [weights.count(method.program) for method in methods]
    quantized, total = sum(count.quantized for count in counts), sum(count.total for count in counts)
    recipe = job.recipe.quantization_recipe
    if recipe and (recipe.quantizers or recipe.ao_quantization_configs) and not quantized:
        untouched = all(method.simulation is None for method in methods)
        if job.request.keep_float:
            job.context.warn(f"No weight was quantized: --keep-float leaves {job.context.recipe} no layer to take.")
        elif any(method.has_layers for method in methods):
            raise ExportError(
                f"Nothing was quantized: {job.context.recipe} takes none of this model's layers.",
                recipe.remedy or "Use a recipe that takes them, or a float one. A graph must not be decomposed first.",
            )
        elif untouched:
            job.context.warn(f"Nothing was quantized: the model has no layer that {job.context.recipe} takes.")
    sources = [method.calibrated_on for method in methods if method.calibrated_on]
    return {
        "weight_share": round(quantized / total, 4) if total else 0.0,
        "calibration": "example" if "example" in sources else next(iter(sources), None),
        "calibration_samples": sum(method.calibration_count for method in methods),
    }


def manifest(
    job: Job, methods: Sequence[Method], program: Serialized, quantization: dict[str, Any], verification: dict[str, Any]
) -> dict[str, Any]:
    plugins = [entry.plugin for entry in (job.owner, *job.passes) if entry]
    tools = {name: versions.installed(name) or "unknown" for name in ("etx-core", "executorch", "torch", "torchao")}
    figures = dict(program.lowered.figures)
    optional = {
        "estimates": figures.pop("estimates", None),
        "backend": figures,
        "keep_float": list(job.request.keep_float),
        "keep_on_cpu": list(job.request.keep_on_cpu),
        "source": next((dict(method.model.source) for method in methods if method.model.source), None),
    }
    fields = {
        "format": manifests.FORMAT,
        "recipe": job.context.recipe,
        "options": options_to_json(job.context.options),
        "passes": list(job.context.passes),
        "bytes": len(program.buffer),
        "sha256": hashlib.sha256(program.buffer).hexdigest(),
        "versions": tools | {plugin.distribution: plugin.version for plugin in plugins},
        "methods": {method.name: method.signature.to_json() for method in methods},
        "operators": program.operators,
        "backends": program.backends,
        "delegation": program.lowered.delegation,
        "quantization": quantization,
        "verification": verification,
        "warnings": job.context.warnings,
        "notes": job.context.notes,
        **{key: value for key, value in optional.items() if value},
    }
    with boundary(
        "The manifest is not strict JSON", "A plugin's figures must be finite numbers, text, lists and dicts."
    ):
        return manifests.validate(fields)
