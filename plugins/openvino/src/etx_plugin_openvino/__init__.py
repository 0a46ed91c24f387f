"""x86 recipes on Intel's OpenVINO."""

from __future__ import annotations

import importlib
import importlib.util
import os
import platform
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pydantic

import etx

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1

_PASSES = [
    etx.PassSpec("attention", "Attention with one additive mask for all layers, and zeros for a fully masked row"),
    etx.PassSpec("scalars", "Numbers as constants of the right type", "edge"),
    etx.PassSpec(
        "integers",
        "Quantized layers and tables in the forms that OpenVINO keeps in int8",
        "edge",
        after=["openvino/scalars"],  # That would fold the weights back to floats.
    ),
]
_REWRITES = [
    *("common/complex", "common/missing-kernels"),
    *(f"common/{name}" for name in ("linears", "simplify", "batch-norm", "gelu", "fold-scales", "first-token")),
    *("openvino/attention", "openvino/scalars"),
]
_FITTING = ["common/smooth", "common/equalize", "common/gptq"]


class Int8Options(etx.Options):
    quantize_embeddings: bool = pydantic.Field(True, description="Store embedding tables as int8.")


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return [
        etx.RecipeSpec("fp32", "x86 CPU, float32", passes=_REWRITES),
        etx.RecipeSpec(
            "int8",
            "x86 CPU, int8: calibrated for convolutions, scaled as it runs for linears",
            Int8Options,
            [*_REWRITES, *_FITTING, "openvino/integers"],
        ),
    ]


@etx.hookimpl
def check_recipe() -> list[etx.Check]:
    machine = f"{platform.system()} on {platform.machine()}"
    if machine != "Linux on x86_64":
        return [etx.Check("Linux on x86_64", False, machine, "Export on such a machine, or use XNNPACK's recipes.")]
    libraries = [
        etx.Check(name, importlib.util.find_spec(name) is not None, remedy="Run: pip install ./plugins/openvino")
        for name in ("openvino", "nncf")
    ]
    # A program is tied to these, and so they are in the cache's key.
    features = [flag for flag in _processor_flags().split() if flag.startswith(("avx", "amx"))]
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA")
    return [*libraries, etx.Check("Processor", True, " ".join(features) + (f", held to {limit}" if limit else ""))]


def _processor_flags() -> str:
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith("flags")), "")


@etx.hookimpl
def create_recipe(name: str, options: etx.Options) -> etx.ExportRecipe:
    from executorch.exir import ExecutorchBackendConfig

    from etx_plugin_openvino import compiler
    from etx_plugin_openvino.partitioner import OpenvinoPartitioner

    quantization = None
    if isinstance(options, Int8Options):
        from etx_plugin_openvino.quantizer import Quantizer

        quantization = etx.QuantizationRecipe(
            quantizers=[Quantizer(tables=options.quantize_embeddings)],
            remedy="Use openvino/fp32. An exported program must be given before run_decompositions.",
        )
    lowering = etx.LoweringRecipe(
        partitioners=[OpenvinoPartitioner()],
        check_ir_validity=False,
        static_shapes=True,
        converts_in_blocks=True,
        scope=compiler.scope,
    )
    # OpenVINO goes on reading its weights where they were loaded, and the runtime frees a segment after loading.
    in_place = ExecutorchBackendConfig(extract_delegate_segments=False, delegate_alignment=64)
    return etx.ExportRecipe(
        quantization_recipe=quantization, lowering_recipe=lowering, executorch_backend_config=in_place
    )


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"]


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return _PASSES


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    return importlib.import_module(f"{__name__}.passes.{name}").run(program, context)


@etx.hookimpl
def describe_program(context: etx.Context) -> Mapping[str, Any]:
    from etx_plugin_openvino import compiler

    return compiler.figures(context)
