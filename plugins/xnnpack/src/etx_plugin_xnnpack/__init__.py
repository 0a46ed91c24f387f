"""CPU recipes on XNNPACK, and the rewrites that make them fast."""

from __future__ import annotations

import dataclasses
import importlib
import platform
from typing import TYPE_CHECKING, Any

import etx
from etx_plugin_xnnpack.options import (
    FloatOptions,
    GroupedOptions,
    HalfOptions,
    Int4PerChannelOptions,
    Pt2eOptions,
    RotatedOptions,
)

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1

# They read the layers and the norms as the quantizer left them.
_FITTING = (
    "common/smooth",
    "common/equalize",
    "common/rotate",
    "common/gptq",
    "common/narrow-cache",
    "common/shortlist",
)
_PASSES = [
    etx.PassSpec("tanh-gelu", "GELU's tanh form in operators that ExecuTorch 1.5 gets right", after=["common/gelu"]),
    etx.PassSpec("windows", "One-dimensional convolutions as linears, which are then quantized"),
    etx.PassSpec("attention", "Attention as two matrix products and a plain softmax, with one mask for all layers"),
    etx.PassSpec("cached-attention", "Attention over a key-value cache as two matrix products inside the delegate"),
    etx.PassSpec("rotary", "Rotary positions as one product with a table that all layers share, and one mean"),
    etx.PassSpec("depthwise", "Large depthwise kernels split into ones that XNNPACK runs fast"),
    etx.PassSpec("winograd", "Float 3x3 convolutions with up to half the multiplications, for larger weights"),
    etx.PassSpec("patches", "Wide float convolutions as plain matrix products"),
    etx.PassSpec("selections", "Layers inside the delegate even if their rows were selected by value, as boxes are"),
    etx.PassSpec("splits", "Splits as slices, which XNNPACK takes"),
    etx.PassSpec("transposes", "Transposes merged, with each other and with XNNPACK's changes of layout"),
    etx.PassSpec("prelu", "PReLU on anything but an image, which ExecuTorch fails to lower, in plain arithmetic"),
    etx.PassSpec("embeddings", "Embedding tables as int8, with a scale for each row", "quantized", after=_FITTING),
    etx.PassSpec(
        "half",
        "Products in float16, where the samples show that it is safe",
        "quantized",
        before=["xnnpack/layer-norm", "xnnpack/group-norm"],  # Their parts must stay in float32.
        after=_FITTING,
    ),
    *(
        etx.PassSpec(name, summary, "quantized", before=["xnnpack/layer-norm"], after=[*_FITTING, "xnnpack/half"])
        for name, summary in {
            "formulas": "Pointwise functions that XNNPACK lacks, such as erf and softplus, as formulas",
            "reductions": "Sums, means, extremes and softmax over any axes, inside the delegate",
            "moves": "Unfolding, padding, repeating, rolling and strided slices, inside the delegate",
            "pooling": "One-dimensional pools, and pools that count their padding, inside the delegate",
            "fallbacks": "Masking, gathering and scattering, in the forms in which the CPU's kernels are fastest",
        }.items()
    ),
    etx.PassSpec("layer-norm", "Layer norm and RMS norm inside the delegate", "quantized", after=_FITTING),
    etx.PassSpec("group-norm", "Group norm and instance norm inside the delegate", "quantized", after=_FITTING),
    etx.PassSpec(
        "shared-bias", "A copy of the bias for each call of a statically quantized layer", "quantized", after=_FITTING
    ),
    etx.PassSpec("views", "Changes of shape as views that XNNPACK takes, also under dynamic shapes", "edge"),
    etx.PassSpec("rsqrt", "Square roots in other forms, because XNNPACK's are NaN at 0 or at infinity", "edge"),
    etx.PassSpec("waves", "A bound on the argument of a sine, because XNNPACK's is wrong for huge ones", "edge"),
]
_WORKAROUNDS = ("tanh-gelu", "prelu", "shared-bias", "rsqrt", "waves")
# The recipes' passes, in the order in which they run.
_ORDER = [
    *("common/complex", "common/resize", "common/indexing", "common/missing-kernels"),
    *("common/linears", "common/simplify", "common/fold-products", "common/batch-norm", "common/conv3d"),
    *("common/gelu", "xnnpack/tanh-gelu"),
    *("common/transposed-1d", "common/fold-scales", "xnnpack/windows", "common/first-token", "xnnpack/attention"),
    *("xnnpack/cached-attention", "xnnpack/rotary", "xnnpack/depthwise"),
    *("xnnpack/winograd", "xnnpack/patches", "xnnpack/selections", "xnnpack/splits"),
    *("xnnpack/transposes", "xnnpack/prelu"),
    *_FITTING,
    *("xnnpack/embeddings", "common/guesses"),
    *("xnnpack/half", "xnnpack/formulas", "xnnpack/reductions", "xnnpack/moves", "xnnpack/pooling"),
    *("xnnpack/fallbacks", "xnnpack/layer-norm", "xnnpack/group-norm", "xnnpack/shared-bias"),
    *("xnnpack/views", "xnnpack/rsqrt", "xnnpack/waves"),
]
_STATIC, _INT4 = ("int8-static", "int8-static-per-tensor"), ("int4", "int4-per-channel", "int4-grouped")
_QUANTIZED = ("int8-dynamic", *_STATIC, *_INT4)
# Winograd's sums do not survive int8. Folded scales make weights small, and the static recipes have a smallest step.
_ONLY_IN = {
    "xnnpack/winograd": ("fp32", "fp16"),
    **dict.fromkeys(("xnnpack/patches", "common/transposed-1d", "common/fold-products"), ("fp32",)),
    "common/fold-scales": ("fp32", "fp16", "int8-dynamic"),
    "xnnpack/embeddings": _QUANTIZED,
    "common/narrow-cache": ("int8-dynamic", *_INT4),
    "xnnpack/rotary": ("fp32", "int8-dynamic", *_INT4),
    "xnnpack/half": ("fp16", "int8-dynamic"),
    "xnnpack/windows": ("int8-dynamic",),
    "xnnpack/shared-bias": _STATIC,
    "common/smooth": ("int8-dynamic", "int4-per-channel", "int4-grouped"),
    "common/equalize": _STATIC,
    "common/gptq": (*_STATIC, *_INT4),
    **dict.fromkeys(("common/rotate", "common/shortlist", "common/guesses"), ("int4",)),
}

# Name, summary, options, and ExecuTorch's name for it.
_RECIPES: list[tuple[str, str, type[etx.Options], str]] = [
    ("fp32", "float32", FloatOptions, "fp32"),
    ("fp16", "float16 weights and arithmetic, with float32 inputs and outputs", HalfOptions, ""),
    ("int8-dynamic", "int8 weights; activations quantized as it runs", Pt2eOptions, "pt2e_int8_dynamic_per_channel"),
    (
        "int8-static",
        "int8 weights per channel; calibrated int8 activations",
        Pt2eOptions,
        "pt2e_int8_static_per_channel",
    ),
    (
        "int8-static-per-tensor",
        "int8 weights per tensor; calibrated int8 activations",
        Pt2eOptions,
        "pt2e_int8_static_per_tensor",
    ),
    ("int4", "for language models: int4 weights behind a rotation, and int8 where that pays", RotatedOptions, ""),
    (
        "int4-per-channel",
        "int4 linear weights per channel; dynamic int8 activations",
        Int4PerChannelOptions,
        "torchao_int8da_int4w_per_channel",
    ),
    # ExecuTorch's "per tensor" recipe quantizes in groups.
    (
        "int4-grouped",
        "int4 linear weights in groups; dynamic int8 activations",
        GroupedOptions,
        "torchao_int8da_int4w_per_tensor",
    ),
]


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return [
        etx.RecipeSpec(
            name,
            f"CPU, {summary}",
            options,
            [item for item in _ORDER if _is_default(item, name)],
            aliases=(f"xnnpack_{alias}",) if alias else (),
        )
        for name, summary, options, alias in _RECIPES
    ]


def _is_default(name: str, recipe: str) -> bool:
    return recipe in _ONLY_IN.get(name, (recipe,))


@etx.hookimpl
def create_recipe(name: str, options: etx.Options) -> etx.ExportRecipe:
    from etx_plugin_xnnpack import recipes

    return recipes.create(name, options)


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return list(_PASSES)


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    folder = "workarounds" if name in _WORKAROUNDS else "passes"
    return importlib.import_module(f"{__name__}.{folder}.{name.replace('-', '_')}").run(program, context)


@etx.hookimpl
def describe_program(context: etx.Context) -> dict[str, Any]:
    from etx_plugin_xnnpack.workarounds import weight_cache

    if context.state.get("xnnpack/halved") is False:
        context.warn(
            "Nothing is in float16: no layer is known to be safe in it. "
            "If you gave no samples, give some with --calibrate.",
            code="nothing-quantized",
        )
    return {"checks": ["XNNPACK's weight cache"]} if weight_cache.check(weight_cache.partitions(context)) else {}


@etx.hookimpl
def create_runner(name: str) -> etx.Runner | None:
    if name != "fp16" or platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    return dataclasses.replace(etx.get_runner("executorch"), note_for=_wider_sums)


def _wider_sums(program: bytes) -> str:
    return (
        "This machine adds float16 products in wider sums than a phone does, so a phone will be less accurate. "
        "Check the program with --runner deploy/cortex-a76."
    )


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return []
