"""Gather what an export found into its manifest."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from etx.data import samples
from etx.errors import EtxWarning, ExportError, boundary
from etx.job.method import Method, PassReport
from etx.job.plan import Plan
from etx.job.request import Request
from etx.pipeline import private_paths
from etx.program import manifest as manifests
from etx.program import side_files, stored_options
from etx.registry import versions
from etx.registry.active import scheme_owner
from etx.spec.context import Context
from etx.spec.options import options_to_json
from etx.spec.recipe import QuantizationRecipe
from etx.steps.lower.serialize import Serialized
from etx.steps.quantize import weights

# With fewer weights than this, a program's size says little. A smaller share of float weights gets no warning.
_MIN_TO_WEIGH, _NOTABLE_SHARE = 100_000, 0.05
# These sections hold text that the user typed, or that came from a plugin or a library.
_FREE_TEXT = ("options", "pass_notes", "delegation", "verification", "warnings", "notes", "backend")


def quantization(methods: Sequence[Method], recipe: QuantizationRecipe | None, context: Context) -> dict[str, Any]:
    """Return the manifest's ``quantization`` section.

    If the recipe should have quantized a layer and did not, this raises an error instead of allowing a float program.
    """
    counts = [weights.count(method.program) for method in methods]
    quantized, total = sum(count.quantized for count in counts), sum(count.total for count in counts)
    if recipe and (recipe.quantizers or recipe.ao_quantization_configs) and not quantized:
        untouched = all(method.simulation is None for method in methods)
        if context.keep_float:
            context.warn(
                f"No weight was quantized: --keep-float leaves {context.recipe} no layer to take.",
                code="nothing-quantized",
            )
        elif reasons := [reason for method in methods for reason in method.unknown_ranges if total]:
            context.warn(
                f"No weight was quantized: no layer has a range that real use would keep to, because {reasons[0]}. "
                "Calibrate on samples that show real use, or choose a recipe that needs no calibration.",
                code="nothing-quantized",
            )
        elif any(method.has_layers for method in methods):
            raise ExportError(
                f"Nothing was quantized: {context.recipe} takes none of this model's layers.",
                recipe.remedy or "Use a recipe that takes them, or a float one. A graph must not be decomposed first.",
                code="nothing-quantized",
            )
        elif untouched:
            context.warn(
                f"Nothing was quantized: the model has no layer that {context.recipe} takes.", code="nothing-quantized"
            )
    calibrations = [method.calibration for method in methods if method.calibration]
    sources = [calibration.source for calibration in calibrations]
    return {
        "weight_share": round(quantized / total, 4) if total else 0.0,
        "calibration": "example" if "example" in sources else next(iter(sources), None),
        "calibration_samples": sum(calibration.count for calibration in calibrations),
    }


def as_stored(section: dict[str, Any], total: int, program: Serialized, context: Context) -> dict[str, Any]:
    """Return ``section`` corrected for weights that were stored as floats after all. ``total`` counts all weights."""
    manager, claimed = program.lowered.manager, section["weight_share"] * total
    widened = program.lowered.figures.get("dequantized_weights")
    if widened is None and claimed >= _MIN_TO_WEIGH and len(program.buffer) >= 4 * total:
        context.warn(
            "The program is as large as the float model, so the backend may have stored its weights as floats.",
            code="stored-in-float",
        )
    floats = (widened or 0) + sum(weights.left_in_float(manager.exported_program(name)) for name in manager.methods)
    if not floats or not claimed:
        return section
    if floats >= _NOTABLE_SHARE * total:
        context.warn(
            f"{min(floats / total, 1):.0%} of the weights were rounded and are stored as floats, which gains nothing.",
            code="stored-in-float",
        )
    return section | {"weight_share": round(max(claimed - floats, 0) / total, 4)}


def manifest(
    plan: Plan,
    program: Serialized,
    quantization: dict[str, Any],
    verification: dict[str, Any],
) -> dict[str, Any]:
    context, methods = plan.context, program.lowered.methods
    plugins = [*(entry.plugin for entry in (plan.owner, *plan.passes) if entry), *plan.plugins.chosen]
    reports = [*(report for method in methods for report in method.pass_reports), *program.lowered.delegate_reports]
    tools = {name: versions.installed(name) or "unknown" for name in ("etx-core", "executorch", "torch", "torchao")}
    figures = {
        key: value for key, value in program.lowered.figures.items() if key not in ("checks", "dequantized_weights")
    }
    sources = (method.model.source_for(samples.described(method.signature)) for method in methods)
    group = methods[0].group
    whole = (
        group.model.source_for(samples.described(methods[0].signature))
        if isinstance(group.model.module, Mapping)
        else {}
    )
    added = plan.plugins.answers("describe_export", methods=methods, verification=verification, plan=plan)
    optional = {
        "estimates": figures.pop("estimates", None),
        "backend": figures,
        "plugins": list(plan.request.plugins),
        "keep_float": list(context.keep_float),
        "keep_on_cpu": list(context.keep_on_cpu),
        "source": next((dict(source) for source in (whole, *sources) if source), None),
        "constant_methods": group.constant_methods,
        "shared_state": group.shared_names,
        "files": side_files.checksums(group.model.files),
        "largest_outlier": context.largest_outlier,
        **_model_options(plan.request),
    }
    warnings = {
        context._without_private.get(message, message): context._warning_codes.get(message, EtxWarning.code)
        for message in context.warnings
    }
    fields = {
        "format": manifests.FORMAT,
        "recipe": context.recipe,
        "options": options_to_json(context.options),
        "passes": list(context.passes),
        **passes(context.passes, reports),
        "bytes": len(program.buffer),
        "sha256": hashlib.sha256(program.buffer).hexdigest(),
        "versions": tools | {plugin.distribution: plugin.version for plugin in plugins},
        "methods": {method.name: method.signature.to_json() for method in methods},
        "operators": program.operators,
        "backends": program.backends,
        "delegation": program.lowered.delegation,
        "quantization": quantization,
        "verification": verification,
        "warnings": list(warnings),
        "warning_codes": list(warnings.values()),
        "notes": context.notes,
    }
    for more in (optional, *added):
        fields |= {key: value for key, value in more.items() if value and key not in fields}
    fields |= {key: private_paths.removed(fields[key], plan.request) for key in _FREE_TEXT if key in fields}
    with boundary(
        "The manifest is not strict JSON",
        "A plugin's figures must be finite numbers, text, lists and dicts.",
        code="plugin-failed",
    ):
        return manifests.validate(fields)


def _model_options(request: Request) -> dict[str, Any]:
    """Return the options with which ``etx verify`` can load the model again, and only the names of the others."""
    if not (request.model_options and (owner := scheme_owner(request.model))):
        return {}
    scheme = request.model.partition(":")[0]
    options = stored_options.of_model(request.model_options, owner, scheme)
    withheld = [name for name in request.model_options if name not in options]
    return {"model_scheme": scheme, "model_options": options, "withheld_model_options": withheld}


def passes(names: Sequence[str], reports: Sequence[PassReport]) -> dict[str, Any]:
    """Summarize each pass over all methods and partitions. It counts as ``changed`` if it changed any of them."""
    results, notes = {}, {}
    for name in names:
        own = [report for report in reports if report.name == name]
        results[name] = min((report.status for report in own), key=["changed", "declined", "unchanged"].index)
        if reasons := list(dict.fromkeys(reason for report in own for reason in report.declined)):
            notes[name] = reasons
    return {"pass_results": results, "pass_notes": notes}
