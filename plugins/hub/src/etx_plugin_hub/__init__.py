"""Models by name from Hugging Face, timm and torchvision, with images, text and audio as their samples."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import etx
from etx_plugin_hub.model import HubModel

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
def load_samples(
    path: Path, model: etx.Model, inputs: Sequence[Mapping[str, Any]], context: etx.Context
) -> Iterable[Any] | None:
    return model.samples(path, inputs, context) if isinstance(model, HubModel) else None
