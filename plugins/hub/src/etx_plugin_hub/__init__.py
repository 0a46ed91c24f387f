"""Models by name from Hugging Face, timm and torchvision, with images, text and audio as their samples."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import etx
from etx_plugin_hub.model import GeneratingModel, HubModel

if TYPE_CHECKING:
    from etx_plugin_hub.generating.generator import Generator
    from etx_plugin_hub.generating.run import Generation

__all__ = ["Generation", "Generator"]

ETX_API = 1

_SCHEMES = {"hf": "huggingface", "timm": "timm_models", "torchvision": "torchvision_models"}


@etx.hookimpl
def get_model_schemes() -> list[str]:
    return list(_SCHEMES)


@etx.hookimpl
def load_model(scheme: str, reference: str, options: Mapping[str, Any], context: etx.Context) -> etx.Model:
    if not reference.strip():
        raise etx.UsageError(f"{scheme}: names no model.", "Put its name after the colon.", code="bad-model")
    return importlib.import_module(f"{__name__}.models.{_SCHEMES[scheme]}").load(reference, options, context)


@etx.hookimpl
def get_reusable_model_options() -> list[str]:
    """Never ``trust_remote_code``."""
    return ["task", "text_column", "label_column", "prompt_name", "camera", "context", "ignore_settings", "pretrained"]


@etx.hookimpl
def get_environment_variables() -> list[str]:
    """These decide which files a name leads to, and whether timm writes attention as one operator."""
    return ["HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "HF_HUB_OFFLINE", "TIMM_USE_OLD_CACHE", "TIMM_FUSED_ATTN"]


@etx.hookimpl
def load_samples(
    path: Path, model: etx.Model, inputs: Sequence[Mapping[str, Any]], context: etx.Context, scored_as: str | None
) -> Iterable[Any] | None:
    if isinstance(model, HubModel | GeneratingModel):
        return model.samples(path, inputs, context, scored_as)
    if model.preprocess is None:
        return None
    from etx_plugin_hub import own

    return own.samples(model, path, inputs, context, scored_as)


@etx.hookimpl
def time_generation(program: etx.Program, seconds: float) -> Mapping[str, Any] | None:
    from etx_plugin_hub.generating import timing

    return timing.measure(program, seconds)


@etx.hookimpl
def get_commands() -> list[Any]:
    from etx_plugin_hub.generating.command import generate

    return [generate]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.generating.generator"), name)
