"""These recipes are for iPhones, iPads and Macs, on Apple's Core ML."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import etx
from etx_plugin_coreml import host
from etx_plugin_coreml.options import Int4Options, Int8Options, Options

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1

_PASSES = [
    etx.PassSpec(
        "float16",
        "Operators that float16 would ruin marked to stay in float32, inside the partition",
        after=["common/float16-range", "common/attention"],
    ),
    etx.PassSpec(
        "weights",
        "Weights stored as integers",
        "quantized",
        before=["common/smooth", "common/rounding", "common/gptq"],
    ),
    etx.PassSpec("placement", "Each operator converted alone, and left on the CPU if that fails or is wrong", "edge"),
]
_SHARED = (
    *("complex", "resize", "indexing", "missing-kernels", "linears", "simplify", "batch-norm", "gelu"),
    *("fold-scales", "fold-norms", "first-token", "attention"),
)
_FLOAT32 = [*(f"common/{name}" for name in _SHARED), "coreml/placement"]
_FLOAT16 = [*_FLOAT32, "common/float16-range", "coreml/float16"]
# A folded layer scale can make the scales of the integers too small for float16.
# A norm's scale would make a row's weights uneven, and common/smooth needs it.
_QUANTIZED = [name for name in _FLOAT16 if name not in ("common/fold-scales", "common/fold-norms")]
_QUANTIZED += ["coreml/weights", "common/rounding", "common/gptq"]
_FLOAT16_FLOOR_DB = 25


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return [
        etx.RecipeSpec("fp16", "Core ML, float16 where it is safe", Options, _FLOAT16, aliases=["coreml_fp16"]),
        etx.RecipeSpec("fp32", "Core ML, float32, on the CPU and the GPU", Options, _FLOAT32, aliases=["coreml_fp32"]),
        etx.RecipeSpec(
            "int8",
            "Core ML, float16 with int8 weights",
            Int8Options,
            _QUANTIZED,
            aliases=["coreml_pt2e_int8_weight_only"],
        ),
        etx.RecipeSpec(
            "int4",
            "Core ML, float16 with int4 weights in linears, and int8 in other layers",
            Int4Options,
            [*_QUANTIZED, "common/smooth"],
            aliases=["coreml_torchao_int4_weight_only_per_group"],
        ),
    ]


@etx.hookimpl
def check_recipe() -> list[etx.Check]:
    return host.checks()


@etx.hookimpl
def create_recipe(name: str, options: Options) -> etx.ExportRecipe:
    from etx_plugin_coreml.lowering import backend
    from etx_plugin_coreml.lowering.partitioner import CoreMLPartitioner
    from etx_plugin_coreml.passes import weights

    lowering = etx.LoweringRecipe(
        partitioners=[CoreMLPartitioner(options)],
        converts_in_blocks=True,
        scope=backend.scope(options, is_float16=name != "fp32"),
        suggests_cpu_recipe="xnnpack/fp32",
        cpu_passes=[weights.store_as_floats],
    )
    return etx.ExportRecipe(
        quantization_recipe=etx.QuantizationRecipe() if isinstance(options, Int8Options) else None,
        lowering_recipe=lowering,
        min_sqnr=_FLOAT16_FLOOR_DB if name == "fp16" else None,  # The graph itself stays in float32.
    )


@etx.hookimpl
def wrap_lowering(methods: Sequence[Any], plan: Any, proceed: Callable[[], etx.ExportResult]) -> etx.ExportResult:
    """A quantized recipe that finds no weight to quantize still computes in float16, and so has that floor."""
    is_unquantized = isinstance(plan.context.options, Int8Options) and not any(item.is_quantized for item in methods)
    if not is_unquantized or plan.recipe.min_sqnr is not None:
        return proceed()
    plan.context.warn(
        f"Nothing was quantized: {plan.context.recipe} found no weight to take.", code="nothing-quantized"
    )
    plan.recipe.min_sqnr = _FLOAT16_FLOOR_DB
    try:
        return proceed()
    finally:
        plan.recipe.min_sqnr = None


@etx.hookimpl
def describe_program(context: etx.Context) -> Mapping[str, Any]:
    from etx_plugin_coreml.lowering import backend

    return backend.figures(context)


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return _PASSES


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    return importlib.import_module(f"{__name__}.passes.{name}").run(program, context)


@etx.hookimpl
def create_runner(options: Options) -> etx.Runner | None:
    return None if host.has_core_ml(options.target) else host.evaluator()


@etx.hookimpl
def get_supported_runners() -> list[etx.RunnerSpec]:
    return [etx.RunnerSpec("mil", "Evaluates the MIL program of each Core ML partition, without Apple's compiler")]


@etx.hookimpl
def check_runner() -> list[etx.Check]:
    return host.checks()


@etx.hookimpl
def create_named_runner() -> etx.Runner:
    return host.evaluator()


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return []
