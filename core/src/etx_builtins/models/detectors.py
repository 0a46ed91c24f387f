"""This module replaces, during tracing, the parts of torchvision's detectors that branch on a count of boxes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from etx._compat.patching import Function, patch
from etx_builtins.models import _compat, nms


@contextlib.contextmanager
def for_any_count() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.enter_context(_compat.replacing_suppression(boxes, nms.nms, nms.batched_nms))
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            stack.enter_context(patch(poolers, "len", _length, default=len))
        if coder := _compat.box_coder():
            stack.enter_context(patch(coder, "decode", _decode))
        yield


def _length(original: Function, items: Any) -> Any:
    """Return a tensor's length as a symbolic size. Python's ``len`` would force it to a plain number."""
    return items.shape[0] if isinstance(items, Tensor) else original(items)


def _decode(_original: Function, coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    return coder.decode_single(codes, torch.cat(list(boxes))).unflatten(1, (-1, 4))
