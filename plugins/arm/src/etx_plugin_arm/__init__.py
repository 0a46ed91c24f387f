"""TOSA, Ethos-U, VGF and Cortex-M recipes, verified on the host."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import etx
from etx_plugin_arm.compilers import tools
from etx_plugin_arm.emulation import layer
from etx_plugin_arm.targets import TARGETS, Target

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1

_NEEDED = ("common/dft", "common/resize", "common/indexing", "common/missing-kernels")
# Those that save cycles on Ethos-U.
_SHARED = ("common/linears", "common/simplify", "common/first-token")
_FITTING = ("common/equalize", "common/gptq")
# Arm fails on a batch norm after a linear, which is folded anyway before quantization.
_FLOAT = ("common/batch-norm",)
_FORMS = etx.PassSpec("cortex-m-forms", "Convolutions and pooling in the forms that CMSIS-NN has kernels for", "aten")
_PASSES = [
    etx.PassSpec("fuse-activations", "A chain of pointwise operators of one tensor as a single table", "aten"),
    etx.PassSpec("insert-rescale", "Each dequantize and quantize pair as one TOSA RESCALE", "delegate"),
    etx.PassSpec("insert-table", "Each quantized function of one input as a fitted TOSA TABLE", "delegate"),
]


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return [
        etx.RecipeSpec(name, target.summary, target.options, _passes_of(target), target.aliases)
        for name, target in TARGETS.items()
    ]


def _passes_of(target: Target) -> tuple[str, ...]:
    own = {"cortex-m": [_FORMS], "ethos-u": [_FORMS, *_PASSES]}.get(target.kind, _PASSES)
    shared: tuple[str, ...] = _SHARED if target.kind == "cortex-m" else (*_SHARED, "common/conv2d")
    if target is TARGETS["ethos-u55-a16w8"]:  # Vela has no transposed convolution of 16 bits for that NPU.
        shared = (*shared, "common/transposed")
    return (*_NEEDED, *((*shared, *_FITTING, *(f"arm/{spec.name}" for spec in own)) if target.bits else _FLOAT))


@etx.hookimpl
def check_recipe(name: str) -> list[etx.Check]:
    return tools.checks(TARGETS[name].kind)


@etx.hookimpl
def create_recipe(name: str, options: etx.Options) -> etx.ExportRecipe:
    if core := TARGETS[name].core:
        from etx_plugin_arm.cortex_m import recipe

        return recipe.create(core, options)
    from etx_plugin_arm import recipes

    return recipes.create(TARGETS[name], options)


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return ["MODEL_CONVERTER_PATH", "MODEL_CONVERTER_LIB_DIR", *layer.DRIVER_VARIABLES]


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return [*_PASSES, _FORMS]


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    return importlib.import_module(f"{__name__}.passes.{name.replace('-', '_')}").run(program, context)


@etx.hookimpl
def describe_program(name: str, programs: Mapping[str, ExportedProgram], context: etx.Context) -> dict[str, Any]:
    from etx_plugin_arm import report

    return report.describe(TARGETS[name], programs, context)


@etx.hookimpl
def describe_serialized(
    name: str, buffer: bytes, planned_bytes: Mapping[str, Sequence[int]], context: etx.Context
) -> dict[str, Any]:
    from etx_plugin_arm import report

    return report.describe_memory(TARGETS[name], len(buffer), sum(map(sum, planned_bytes.values())), context)


@etx.hookimpl
def create_runner(name: str, options: etx.Options, context: etx.Context | None) -> etx.Runner:
    from etx_plugin_arm import runner

    return runner.create(TARGETS[name], options, context)
