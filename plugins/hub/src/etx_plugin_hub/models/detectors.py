"""The task ``object-detection``: one image in, and ``boxes`` in its pixels, ``scores`` and ``labels`` out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

import etx
from etx_plugin_hub.model import Modality, Sizes
from etx_plugin_hub.models import vision

TASK = "object-detection"
# As many as COCO's measure reads.
_MOST_BOXES = 100


def check_batch(pixels: torch.Tensor) -> None:
    if not isinstance(pixels.shape[0], int) or pixels.shape[0] != 1:
        raise etx.UsageError(
            "A detector's program takes one image, since each has its own number of boxes.",
            "Give its input a batch of 1.",
            code="bad-option",
        )


class Torchvision(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        check_batch(images)
        return self.model([images[0]])[0]


def of_queries(
    logits: torch.Tensor, boxes: torch.Tensor, classes: int, pixels: torch.Tensor
) -> dict[str, torch.Tensor]:
    """From one image's queries in transformers, whose boxes are a centre and a size, as shares of the image."""
    if logits.shape[-1] > classes:  # The last class is no object.
        scores, labels = logits.softmax(-1)[:, :-1].max(-1)
        scores, queries = scores.topk(min(_MOST_BOXES, len(scores)))
        labels = labels[queries]
    else:
        scores, places = logits.flatten().topk(min(_MOST_BOXES, logits.numel()))
        scores, queries, labels = scores.sigmoid(), places // logits.shape[-1], places % logits.shape[-1]
    x, y, width, height = boxes[queries].unbind(-1)
    rows, columns = pixels.shape[-2:]
    corners = [(x - width / 2) * columns, (y - height / 2) * rows, (x + width / 2) * columns, (y + height / 2) * rows]
    return {"boxes": torch.stack(corners, -1), "scores": scores, "labels": labels}


def modality(name: str, shape: Sizes, to_tensor: Any, described: Mapping[str, Any]) -> Modality:
    """An image is stretched to the input, so that no object is cropped away."""

    def steps_at(height: int, width: int) -> vision.Steps:
        def apply(image: Image.Image) -> torch.Tensor:
            return to_tensor(image.resize((width, height), Image.Resampling.BILINEAR))

        return vision.Steps(
            apply, {**described, "size": [height, width], "crop": "squash", "interpolation": "bilinear"}
        )

    return dataclasses.replace(vision.modality(name, shape, steps_at), finds_boxes=True)  # type: ignore[arg-type]
