"""``torchvision:NAME[@WEIGHTS]``, for its image classifiers and its detectors."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import torchvision
from torchvision.transforms.functional import to_tensor

import etx
from etx_plugin_hub.model import Modality, assemble
from etx_plugin_hub.models import camera, detectors, downloads, settings, vision


class Settings(settings.VisionSettings):
    task: str | None = None


def load(reference: str, options: Mapping[str, Any], context: etx.Context) -> etx.Model:
    chosen = settings.parse(Settings, options)
    pretrained = chosen.pretrained
    name, _, version = reference.partition("@")
    name, known = name.lower(), torchvision.models.list_models(module=torchvision.models)
    detecting = torchvision.models.list_models(module=torchvision.models.detection)
    task = detectors.TASK if name in detecting else "image-classification"
    if name not in (known := [*known, *detecting]):
        if name in torchvision.models.list_models():
            raise etx.UsageError(
                f"torchvision:{name} is no image classifier or detector.",
                "Export it from a factory function.",
                code="unsupported-model",
            )
        nearest = difflib.get_close_matches(name, known, n=1)
        raise etx.UsageError(
            f"torchvision has no model named {name}.",
            f"Did you mean {nearest[0]}?" if nearest else "Check the name.",
            code="bad-model",
        )
    if chosen.task not in (None, task):
        raise etx.UsageError(f"The task of torchvision:{name} is {task}.", "Drop task.", code="bad-option")
    choices = torchvision.models.get_model_weights(name).__members__
    if (weights := choices.get(version.upper() or "DEFAULT")) is None:
        raise etx.UsageError(
            f"torchvision:{name} has no weights {version}.", f"Choose from: {', '.join(choices)}.", code="bad-model"
        )
    more: dict[str, Any] = {}
    if task == detectors.TASK and not pretrained:  # With random weights, no score would reach the threshold.
        more = {"weights_backbone": None, "box_score_thresh" if "rcnn" in name else "score_thresh": 0.0}
    with downloads.explained(f"torchvision:{reference}"):
        module = torchvision.models.get_model(name, weights=weights if pretrained else None, progress=False, **more)
    if not pretrained:
        context.warn("The weights are random, so the program shows only speed and size.", code="hub/random-weights")
    source = {
        "scheme": "torchvision",
        "id": name,
        "revision": weights.name if pretrained else None,
        "task": task,
        "labels": list(weights.meta["categories"]),
    }
    if task == detectors.TASK:
        shape = (3, *(module.transform.fixed_size or module.transform.min_size[-1:] * 2)[::-1])
        described = {"rescale": 1 / 255, "mean": [0.0] * 3, "std": [1.0] * 3}
        module, modality = detectors.Torchvision(module), detectors.modality("images", shape, to_tensor, described)
    else:
        modality, shape = _of_a_classifier(module, weights)
    modality, sizes = camera.adapted(module, modality, shape) if chosen.camera else (modality, shape)
    return assemble(module, modality, sizes, source=source, label_column=chosen.label_column)


def _of_a_classifier(module: Any, weights: Any) -> tuple[Modality, Any]:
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

    return vision.modality(next(iter(inspect.signature(module.forward).parameters)), shape, steps_at), shape
