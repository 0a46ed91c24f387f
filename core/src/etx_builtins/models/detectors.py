"""Replace, during tracing, the parts of torchvision's detectors that branch or loop on a count of boxes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from etx._compat import torch_compat
from etx._compat.patching import Function, patch
from etx_builtins.control_flow.python.decisions import length
from etx_builtins.models import _compat, instances, nms


@contextlib.contextmanager
def for_any_count() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.enter_context(_compat.replacing_suppression(boxes, nms.nms, nms.batched_nms))
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            stack.enter_context(patch(poolers, "len", length, default=len))
        if coder := _compat.box_coder():
            stack.enter_context(patch(coder, "decode", _decode))
        if heads := sys.modules.get("torchvision.models.detection.roi_heads"):
            stack.enter_context(patch(heads.RoIHeads, "forward", functools.partial(_with_keypoints, heads)))
            paste = functools.partial(instances.paste_masks, heads)
            transform = sys.modules["torchvision.models.detection.transform"]
            stack.enter_context(patch(transform, "paste_masks_in_image", lambda _, *args: paste(*args)))
        yield


def _with_keypoints(heads: Any, original: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the second stage. It clips each box to its image, which so bounds the size of a resized map."""
    sizes = kwargs.get("image_shapes") or args[2]
    largest = [max(torch_compat.size_range(size[axis])[1] or 0 for size in sizes) for axis in (0, 1)]
    with patch(heads, "heatmaps_to_keypoints", lambda _, *given: instances.find_keypoints(largest, *given)):
        return original(layer, *args, **kwargs)


def _decode(_original: Function, coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    return coder.decode_single(codes, torch.cat(list(boxes))).unflatten(1, (-1, 4))
