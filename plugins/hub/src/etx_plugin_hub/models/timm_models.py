"""``timm:NAME``."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import timm

import etx
from etx_plugin_hub.model import assemble
from etx_plugin_hub.models import camera, downloads, settings, vision


def load(reference: str, options: Mapping[str, Any], context: etx.Context) -> etx.Model:
    chosen = settings.parse(settings.VisionSettings, options)
    pretrained = chosen.pretrained
    name = reference.removeprefix("timm/")
    if "/" not in name and not (timm.is_model(name) and (not pretrained or _has_weights(name))):
        known = timm.list_pretrained()
        nearest = difflib.get_close_matches(name, known, n=1)
        raise etx.UsageError(
            f"timm has no pretrained model named {name}.",
            f"Did you mean {nearest[0]}?" if nearest else "Check the name.",
            code="bad-model",
        )
    with downloads.explained(f"timm:{reference}"):
        module = timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=pretrained)
    if not pretrained:
        context.warn("The weights are random, so the program shows only speed and size.", code="hub/random-weights")
    data = timm.data.resolve_model_data_config(module)

    def steps_at(height: int, width: int) -> vision.Steps:
        described = {
            "size": [height, width],
            "crop_share": data["crop_pct"],
            "crop": data["crop_mode"],
            "interpolation": data["interpolation"],
            "rescale": 1 / 255,
            "mean": list(data["mean"]),
            "std": list(data["std"]),
        }
        resized = data | {"input_size": (data["input_size"][0], height, width)}
        return vision.Steps(timm.data.create_transform(**resized), described)

    source = {
        "scheme": "timm",
        "id": name,
        "revision": _revision(module) if pretrained else None,
        "task": "image-classification" if module.num_classes else "image-features",
        "labels": _labels(module),
    }
    modality, sizes = vision.modality("x", data["input_size"], steps_at), data["input_size"]
    if chosen.camera:
        modality, sizes = camera.adapted(module, modality, sizes)
    return assemble(module, modality, sizes, source=source, label_column=chosen.label_column)


def _has_weights(name: str) -> bool:
    with contextlib.suppress(RuntimeError):  # An unknown tag.
        return bool(getattr(timm.get_pretrained_cfg(name), "has_weights", False))
    return False


def _revision(module: Any) -> str | None:
    """The commit whose weights were loaded, which names their folder in the cache."""
    repository, _, revision = (module.pretrained_cfg.get("hf_hub_id") or "").partition("@")
    for name in ("model.safetensors", "pytorch_model.bin") if repository else ():
        if isinstance(path := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None), str):
            return Path(path).parent.name
    return None


def _labels(module: Any) -> list[str] | None:
    if names := module.pretrained_cfg.get("label_names"):
        return list(names)
    subset = timm.data.infer_imagenet_subset(module)
    return list(timm.data.ImageNetInfo(subset).label_descriptions()) if subset else None
