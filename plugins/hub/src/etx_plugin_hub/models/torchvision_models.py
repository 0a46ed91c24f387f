"""``torchvision:NAME[@WEIGHTS]``, for its image classifiers."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import torchvision

import etx
from etx_plugin_hub.model import assemble
from etx_plugin_hub.models import camera, downloads, settings, vision


def load(reference: str, options: Mapping[str, Any], context: etx.Context) -> etx.Model:
    chosen = settings.parse(settings.VisionSettings, options)
    pretrained = chosen.pretrained
    name, _, version = reference.partition("@")
    name, known = name.lower(), torchvision.models.list_models(module=torchvision.models)
    if name not in known:
        if name in torchvision.models.list_models():
            raise etx.UsageError(
                f"torchvision:{name} is no image classifier.",
                "Export it from a factory function.",
                code="unsupported-model",
            )
        nearest = difflib.get_close_matches(name, known, n=1)
        raise etx.UsageError(
            f"torchvision has no model named {name}.",
            f"Did you mean {nearest[0]}?" if nearest else "Check the name.",
            code="bad-model",
        )
    choices = torchvision.models.get_model_weights(name).__members__
    if (weights := choices.get(version.upper() or "DEFAULT")) is None:
        raise etx.UsageError(
            f"torchvision:{name} has no weights {version}.", f"Choose from: {', '.join(choices)}.", code="bad-model"
        )
    with downloads.explained(f"torchvision:{reference}"):
        module = torchvision.models.get_model(name, weights=weights if pretrained else None, progress=False)
    if not pretrained:
        context.warn("The weights are random, so the program shows only speed and size.", code="hub/random-weights")
    own = weights.transforms()
    shape = (3, *(own.crop_size * 2)[:2])

    def steps_at(height: int, width: int) -> vision.Steps:
        side = max(height, width)
        transform = weights.transforms(crop_size=side, resize_size=round(own.resize_size[0] * side / own.crop_size[0]))
        described = {
            "size": [height, width],
            "resize": list(transform.resize_size),
            "crop": "center",
            "interpolation": transform.interpolation.value,
            "rescale": 1 / 255,
            "mean": list(transform.mean),
            "std": list(transform.std),
        }
        return vision.Steps(transform, described)

    source = {
        "scheme": "torchvision",
        "id": name,
        "revision": weights.name if pretrained else None,
        "task": "image-classification",
        "labels": list(weights.meta["categories"]),
    }
    argument = next(iter(inspect.signature(module.forward).parameters))
    modality = vision.modality(argument, shape, steps_at)
    modality, sizes = camera.adapted(module, modality, shape) if chosen.camera else (modality, shape)
    return assemble(module, modality, sizes, source=source, label_column=chosen.label_column)
