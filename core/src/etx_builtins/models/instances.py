"""Compute the masks and the keypoints of torchvision's detectors, for which its own code loops over the boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from etx._compat import torch_compat
from etx.graph.builder import PREFERS_FLOAT, marking


def _resizing(places: Tensor, count: Tensor, length: int, kernel: Callable[[Tensor], Tensor], reach: int) -> Tensor:
    """Return the weight of each of ``length`` pixels at ``places``, in an image that is resized to ``count`` pixels.

    A tap outside the image reads the pixel at its edge.
    """
    sources = (places + 0.5) * (length / count) - 0.5
    taps = torch.arange(-reach, length + reach)
    weights = kernel((sources[..., None] - taps.to(sources.dtype)).abs())
    return torch.nn.functional.linear(weights, (taps.clamp(0, length - 1) == torch.arange(length)[:, None]).float())


def _linear(distances: Tensor) -> Tensor:
    return (1 - distances).relu()


def _cubic(distances: Tensor) -> Tensor:
    """The kernel of PyTorch's bicubic resizing. Each piece is 0 where the other takes over."""
    near, far = distances.clamp(max=1), distances.clamp(1, 2)
    return (1.25 * near - 2.25) * near * near + 1 - 0.75 * (far - 1) * (far - 2) * (far - 2)


def paste_masks(heads: Any, masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1) -> Tensor:
    """Resize each mask to its box, in an image of zeros. That is a product with a matrix on either side."""
    with marking(PREFERS_FLOAT):
        masks, scale = heads.expand_masks(masks, padding)
        centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * scale
        starts, ends = (centres - halves).trunc(), (centres + halves).trunc()
        sides = []
        for axis, size in ((1, img_shape[0]), (0, img_shape[1])):
            start, count = starts[:, axis, None], (ends - starts + 1).clamp(min=1)[:, axis, None]
            places = torch.arange(size, dtype=boxes.dtype) - start
            is_inside = (places + 1).clamp(0, 1) * (count - places).clamp(0, 1)
            sides.append(_resizing(places, count, masks.shape[-1], _linear, 1) * is_inside[..., None])
        return torch.bmm(torch.bmm(sides[0], masks[:, 0]), sides[1].transpose(1, 2))[:, None]


def find_keypoints(largest: Sequence[int], maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Find the peak of each map once it is resized to its box, whose height and width are at most ``largest``."""

    def peaks(own: Tensor, counts: Tensor) -> list[Tensor]:
        sides = []
        for axis, most in enumerate(largest):
            size: Any = counts[1 - axis].long().clamp(1, most).item()
            torch.ops.aten.sym_constrain_range(size, min=1, max=most)
            sides.append(_resizing(torch.arange(size).float(), counts[1 - axis], own.shape[axis - 2], _cubic, 2))
        # The width comes first, as in PyTorch. The first of equal peaks is in the first of their rows.
        strips = torch.bmm(own.transpose(0, 1).reshape(1, -1, own.shape[2]), sides[1].t()[None])
        resized = torch.bmm(sides[0][None], strips.reshape(1, own.shape[1], -1))
        in_rows, columns = resized.reshape(sides[0].shape[0], own.shape[0], sides[1].shape[0]).max(2)
        scores, rows = in_rows.max(0)
        return [torch.stack([columns.gather(0, rows[None])[0], rows], 1).float(), scores]

    with marking(PREFERS_FLOAT):
        sizes = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
        # There is one more box, since a loop needs a step.
        padded = [torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1) + [0, 1], 1) for x in (maps, sizes.ceil())]
        places, scores = (x[: rois.shape[0]] for x in torch_compat.SCAN(peaks, [], padded, ()))
        points = (places + 0.5) * (sizes / sizes.ceil())[:, None] + rois[:, None, :2]
        return torch.constant_pad_nd(points, (0, 1), 1), scores
