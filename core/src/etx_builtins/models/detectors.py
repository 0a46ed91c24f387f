"""What tracing is given in the place of those parts of torchvision's detectors that branch on a count of boxes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from etx._compat import patching
from etx_builtins.models import _compat, nms


@contextlib.contextmanager
def for_any_count() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.enter_context(_compat.with_code_of(boxes.nms, nms.nms))
            stack.enter_context(_compat.with_code_of(boxes.batched_nms, nms.batched_nms))
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            stack.enter_context(patching.with_global(poolers, "len", _length))
        if coder := _compat.box_coder():
            stack.enter_context(patching.replaced(coder, "decode", _decode))
        yield


def _length(items: Any) -> Any:
    """Python's ``len`` must give a plain number."""
    return items.shape[0] if isinstance(items, Tensor) else len(items)


def _decode(coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    return coder.decode_single(codes, torch.cat(list(boxes))).unflatten(1, (-1, 4))
