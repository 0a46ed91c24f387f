"""This module rewrites non-maximum suppression as a loop that takes the best box and drops those that overlap it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from etx._compat import torch_compat
from etx.errors import ExportError
from etx.graph import source_lines
from etx.graph.builder import EXACT, PREFERS_FLOAT, marking
from etx.graph.nodes import arguments, shape
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall
from etx_builtins.control_flow.outline import OURS

aten = torch.ops.aten


def _eager(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    import torchvision

    classes = torch.zeros(len(boxes)) if classes is None else classes
    return torchvision.ops.batched_nms(boxes, scores, classes, threshold)


def _kept(boxes: Tensor, *_: Any) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size(max=torch_compat.size_range(boxes.shape[0])[1])
    return boxes.new_empty(count, dtype=torch.int64)


# What tracing is given in the place of torchvision's functions. Those branch on a count, and do not bound their result.
torch.library.define("etx::nms", "(Tensor boxes, Tensor scores, Tensor? classes, float threshold) -> Tensor")
torch.library.impl("etx::nms", "CPU", _eager)
torch.library.register_fake("etx::nms", _kept)
NAMES = ("etx.nms.default", "torchvision.nms.default")


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.etx.nms(boxes, scores, idxs, iou_threshold)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.etx.nms(boxes, scores, None, iou_threshold)


def most_read(node: Node) -> int | None:
    """Return the most kept boxes that the graph can read, or None if nothing bounds them. A detector reads few."""
    ends = [torch_compat.size_range(shape(node.all_input_nodes[0])[0])[1]]
    readers = [user for user in node.users if not _is_only_checked(user)]
    if readers and all(user.target is aten.slice.Tensor and (arguments(user)["start"] or 0) == 0 for user in readers):
        given = [arguments(user)["end"] for user in readers]
        ends += [max(given)] if all(isinstance(end, int) and end >= 0 for end in given) else []
    return min((end for end in ends if end is not None), default=None)


def _is_only_checked(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
    return node.target is torch_compat.ASSERT_SCALAR or (is_number and all(map(_is_only_checked, node.users)))


def suppress(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float, steps: int) -> Tensor:
    """Return the positions of the kept boxes, the best first, and at most ``steps`` of them.

    The arithmetic is torchvision's, in the same order, so an overlap at the threshold falls on the same side.
    """
    # That compares in double precision.
    limit = float(np.float32(threshold))
    limit = limit if limit <= threshold else float(np.nextafter(np.float32(threshold), np.float32(-math.inf)))
    with marking(EXACT, OURS, PREFERS_FLOAT):
        # One more box, which is gone from the start, so that no tensor in the loop is empty.
        ranks = torch.constant_pad_nd(scores.detach(), (0, 1))
        left, top, right, bottom = (torch.constant_pad_nd(boxes.detach()[:, axis], (0, 1)) for axis in range(4))
        columns = [ranks, left, top, right, bottom, (right - left) * (bottom - top)]
        columns += [] if classes is None else [torch.constant_pad_nd(classes, (0, 1))]
        room: Any = torch_compat.size_range(ranks.shape[0])[1]

        def take_best(gone: Tensor, ranks: Tensor, *columns: Tensor) -> list[Tensor]:
            gone = gone.narrow(0, 0, ranks.shape[0])
            # A comparison with -Inf would count as the model's own check for it, and keep the detector on the CPU.
            lowest = torch.finfo(ranks.dtype).min
            rank, best = ranks.clamp(min=lowest).masked_fill(gone, -math.inf).max(0, keepdim=True)
            own = [column.index_select(0, best) for column in columns]
            width, height = (
                (torch.minimum(columns[n + 2], own[n + 2]) - torch.maximum(columns[n], own[n])).relu() for n in (0, 1)
            )
            shared = width * height
            overlaps = shared / (own[4] + columns[4] - shared) > limit
            overlaps = overlaps if classes is None else overlaps & (columns[5] == own[5])
            gone = (gone | overlaps).scatter(0, best, True)
            return [torch.constant_pad_nd(gone, (0, room - ranks.shape[0])), best.masked_fill(rank < lowest, -1)]

        def idle(gone: Tensor, *_: Tensor) -> list[Tensor]:
            return [gone.clone(), torch.full((1,), -1)]

        def step(gone: Tensor, last: Tensor, _: Tensor, *columns: Tensor) -> list[Tensor]:
            gone, best = torch_compat.COND(last >= 0, take_best, idle, (gone, *columns))
            return [gone, best, best]

        start = [torch.arange(room) >= scores.shape[0], torch.zeros(1, dtype=torch.int64)]
        counter = torch.zeros(torch.sym_min(ranks.shape[0], max(steps, 1)), dtype=torch.bool)
        taken = torch_compat.SCAN(step, start, [counter], tuple(columns))[2].reshape(-1)
    return taken.index_select(0, (taken >= 0).nonzero().reshape(-1))


def _rewrite(call: CapturedCall) -> Any:
    args = list[Any](call.node.args)
    if (steps := most_read(call.node)) is None:
        raise ExportError(
            f"The number of boxes has no upper bound ({source_lines.quoted(call.node)}).",
            "Take the best ones first, as in `best = scores.topk(100).indices`.",
            code="unbounded-size",
        )
    classes = args[2] if len(args) > 3 else None
    return call.trace(suppress, *args[:2], classes, args[-1], steps)


REWRITE = CaptureRewrite(NAMES, _rewrite)
