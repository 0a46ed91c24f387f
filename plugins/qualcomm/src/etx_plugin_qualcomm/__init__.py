"""Recipes for the Hexagon NPU of Qualcomm's chips. Listings import this module, so it imports no torch."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import etx
from etx_plugin_qualcomm import sdk
from etx_plugin_qualcomm.options import SOCS, A16W4Options, Fp16Options, Int8Options, Options

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1

_PASSES = [
    etx.PassSpec("forms", "Operators that the NPU lacks, written with those that it has", after=["common/attention"]),
    etx.PassSpec("tables", "Embedding tables with rows of equal size, which then fit one int8 scale"),
    etx.PassSpec("widths", "16 bits for the tensors that lose most in 8", after=["qualcomm/forms", "qualcomm/tables"]),
    etx.PassSpec("gelu", "GELU as a formula, which is more exact than QNN's in float16", before=["qualcomm/half"]),
    etx.PassSpec("half", "What float16 would lose, kept in float32 on the CPU", after=["qualcomm/forms"]),
    etx.PassSpec("blocks", "Scales of int4 blocks as the NPU stores them", "quantized", after=["common/gptq"]),
]
_SHARED = [
    f"common/{name}"
    for name in (
        *("dft", "resize", "indexing", "missing-kernels", "linears", "simplify", "batch-norm", "conv3d", "conv2d"),
        *("gelu", "fold-scales", "first-token"),
    )
]
_FORMS = ["common/attention", "qualcomm/forms"]


def _quantized(*passes: str) -> list[str]:
    return [*_SHARED, "common/rms-norm", *_FORMS, "qualcomm/tables", *passes, "common/gptq"]


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return [
        etx.RecipeSpec(
            "int8",
            "Snapdragon NPU, int8, with 16 bits for the tensors that need them",
            Int8Options,
            _quantized("qualcomm/widths", "common/smooth", "common/equalize"),
        ),
        etx.RecipeSpec("a16w8", "Snapdragon NPU, 16-bit activations and int8 weights", Options, _quantized()),
        etx.RecipeSpec(
            "a16w4",
            "Snapdragon NPU, 16-bit activations, and int4 weights in linears",
            A16W4Options,
            _quantized("common/smooth", "qualcomm/blocks"),
        ),
        etx.RecipeSpec(
            "fp16",
            "Snapdragon NPU, float16",
            Fp16Options,
            [*_SHARED, "common/float16-range", *_FORMS, "qualcomm/gelu", "qualcomm/half"],
        ),
    ]


@etx.hookimpl
def check_recipe() -> list[etx.Check]:
    return sdk.checks()


@etx.hookimpl
def create_recipe(name: str, options: Options) -> etx.ExportRecipe:
    from etx_plugin_qualcomm import recipes

    return recipes.create(name, options)


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return [sdk.ROOT]


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return _PASSES


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    return importlib.import_module(f"{__name__}.passes.{name}").run(program, context)


@etx.hookimpl
def convert_to_edge(programs: Mapping[str, ExportedProgram], plan: Any) -> None:
    from etx_plugin_qualcomm import recipes

    recipes.fold_early(programs.values(), plan.recipe)


@etx.hookimpl
def describe_program(context: etx.Context) -> Mapping[str, Any]:
    soc, release = cast("Options", context.options).soc, sdk.find().release
    context.note(
        f"The program is compiled for the {soc} (Hexagon v{SOCS[soc].arch}), and needs QNN {release} or later."
    )
    return {"soc": soc, "htp_arch": f"v{SOCS[soc].arch}", "qnn_version": release}


@etx.hookimpl
def create_runner(context: etx.Context | None) -> etx.Runner:
    from etx_plugin_qualcomm.native import simulator

    # An export's verification has a child process already. A saved program may be loaded in the user's own.
    return simulator.runner(needs_a_process=context is None)
