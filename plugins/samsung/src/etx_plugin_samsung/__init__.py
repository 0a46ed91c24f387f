"""Exynos NPU recipes: a preview on the host, lowering with Samsung's SDK, and a runner for a phone."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import etx
from etx_plugin_samsung.enn import native
from etx_plugin_samsung.options import A8W8Options, EnnOptions, PreviewOptions
from etx_plugin_samsung.phone import device

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult
    from etx_plugin_samsung.tester import SamsungTester

__all__ = ["SamsungTester"]

ETX_API = 1

_PREVIEW = "preview-a8w8"
# Those that keep operators on the NPU, by the forecast.
_SHARED = tuple(f"common/{name}" for name in ("complex", "missing-kernels", "linears", "simplify", "conv2d", "gelu"))
_ENN_PASSES = (*_SHARED, "samsung/expand-alpha", "samsung/plain-arguments")
_FITTING = ("common/equalize", "common/gptq")
# The quantizer takes no transposed convolution.
_INT8_PASSES = (*_ENN_PASSES, "common/transposed", *_FITTING)
_RECIPES = [
    etx.RecipeSpec(
        _PREVIEW, "CPU preview of enn-a8w8; needs no SDK", PreviewOptions, (*_INT8_PASSES, "samsung/forecast")
    ),
    etx.RecipeSpec("enn-a8w8", "Exynos NPU, int8", A8W8Options, (*_INT8_PASSES, "samsung/float-fallbacks")),
    etx.RecipeSpec("enn-fp16", "Exynos NPU, float16", EnnOptions, _ENN_PASSES),
]
_PASSES = [
    etx.PassSpec("expand-alpha", "The alpha of add and sub as a product, because ENN has none", "aten"),
    etx.PassSpec("plain-arguments", "Upsampling, pools and permutations with the arguments that ENN reads", "aten"),
    etx.PassSpec(
        "forecast", "Report what ENN would take; changes nothing", "quantized", after=("common/smooth", *_FITTING)
    ),
    etx.PassSpec("float-fallbacks", "Drop the conversions that serve only operators on the CPU", "edge"),
]


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    return _RECIPES


@etx.hookimpl
def check_recipe(name: str, options: Any) -> list[etx.Check]:
    if name == _PREVIEW:
        return device.preview_checks(options) if options.device else []
    return [*native.checks(options.native_dir), *device.checks(options)]


@etx.hookimpl
def create_recipe(name: str, options: etx.Options) -> etx.ExportRecipe:
    from etx_plugin_samsung import recipes

    return recipes.preview(options) if name == _PREVIEW else recipes.enn(options)


@etx.hookimpl
def get_environment_variables() -> list[str]:
    """The variables that start with ``ETX_SAMSUNG_`` need no entry, because all of etx's own are in the cache's key."""
    return ["EXYNOS_AI_LITECORE_ROOT", "ANDROID_SERIAL"]


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return _PASSES


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    return importlib.import_module(f"{__name__}.passes.{name.replace('-', '_')}").run(program, context)


@etx.hookimpl
def describe_program(name: str, programs: Any, context: etx.Context) -> dict[str, Any]:
    from etx_plugin_samsung import report

    return report.preview(context) if name == _PREVIEW else report.enn(programs, context)


@etx.hookimpl
def create_runner(name: str, options: Any, context: etx.Context | None) -> etx.Runner | None:
    # A saved program runs only on a device that is named now, never on one that its manifest names.
    options = options if context else PreviewOptions.model_construct()
    return None if name == _PREVIEW and not options.device else device.runner(options)


def __getattr__(name: str) -> Any:
    if name != "SamsungTester":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.tester").SamsungTester
