"""An image processor's own steps, set to give another size."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image, ImageOps

import etx
from etx_plugin_hub.models.vision import Steps

# A square image first, and then a wide and a tall one.
_PROBES = ((256, 256), (320, 200), (200, 320))
_SIZING_STEPS = ("do_resize", "do_center_crop", "do_pad", "do_thumbnail")


class Resizable:
    """``shape`` is what the processor gives by itself, and ``described`` are its settings, as in the manifest."""

    def __init__(self, processor: Any, mode: str, described: Mapping[str, Any]) -> None:
        self._processor, self._described = processor, described
        self._probes = [Image.new(mode, size) for size in _PROBES]
        self.shape = tuple(self._processed({}, self._probes[0]).shape)

    def steps_at(self, height: int, width: int) -> Steps:
        """With its sizes scaled. A processor that has no setting for the size is given an image of that size."""
        settings = {} if (height, width) == self.shape[1:] else self._scaled(height, width)
        sizes = {tuple(self._processed(settings, probe).shape[1:]) for probe in self._probes}
        scaled = functools.partial(self._processed, settings)
        if sizes == {(height, width)}:
            return Steps(scaled, {**self._described, **settings})
        is_resized = self._described.get("do_resize") and self._described.get("size")
        if is_resized and all(rows >= height and columns >= width for rows, columns in sizes):
            return Steps(scaled, {**self._described, **settings, "crop_after": [height, width]})
        settings = {step: False for step in _SIZING_STEPS if self._described.get(step)}

        def fitted(image: Image.Image) -> torch.Tensor:
            return self._processed(settings, ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC))

        if fitted(self._probes[0]).shape[1:] != (height, width):
            raise etx.UsageError(
                f"{type(self._processor).__name__} cannot give images of {height}x{width}.",
                f"Export at its own size, {'x'.join(map(str, self.shape[1:]))}.",
                code="bad-option",
            )
        return Steps(fitted, {**self._described, **settings, "fit_before": [height, width]})

    def _scaled(self, height: int, width: int) -> dict[str, Any]:
        """A crop keeps its share of the resized image."""
        by_height, by_width = height / self.shape[1], width / self.shape[2]
        by_edge = max(by_height, by_width)
        factors = {"height": by_height, "width": by_width, "max_height": by_height, "max_width": by_width}
        return {
            setting: {key: max(1, round(value * factors.get(key, by_edge))) for key, value in sizes.items() if value}
            for setting in ("size", "crop_size", "pad_size")
            if isinstance(sizes := self._described.get(setting), dict)
        }

    def _processed(self, settings: Mapping[str, Any], image: Image.Image) -> torch.Tensor:
        return self._processor(image, return_tensors="pt", **settings)["pixel_values"][0]
