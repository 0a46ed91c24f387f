"""Run the float model so that a probe cannot crash it, and so that its sorts have only one right result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from etx._compat import torch_compat
from etx.graph import control_flow
from etx.graph.nodes import op_name, target_name
from etx.job.method import Function, Method

aten = torch.ops.aten
# These kernels of torchvision check nothing, and read wherever a box says.
_REGIONS = tuple(f"torchvision.{name}.default" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"))
# These may give the index of any of several equal values.
_UNSTABLE = ("aten.sort.", "aten.argsort.default", "aten.kthvalue.", "aten.mode.")
# A box that is this many times larger than its image has more sampling points than memory holds.
_LARGEST_BOX = 16


def guarded(method: Method) -> Method:
    """Return the method with such a reference, if its model needs one."""
    if not any(
        op_name(node).startswith((*_REGIONS, *_UNSTABLE)) for node in control_flow.all_calls(method.first_graph)
    ):
        return method

    def start() -> Function:
        function = method.reference()

        def run(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            with torch_compat.intercepting_operators(_call):
                return function(tensors)

        vars(run).update(vars(function))
        return run

    return dataclasses.replace(method, reference=start)


def _call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if target_name(operator) in _REGIONS:
        _check_boxes(*args[:3])
    return _WITH_ONE_RESULT.get(operator, operator)(*args, **kwargs)


def _sort(x: torch.Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    found = [torch.atleast_1d(part).narrow(dim, k - 1, 1) for part in _sort(x, dim)]
    return tuple(part if keepdim and x.dim() else part.squeeze(dim) for part in found)


def _mode(x: torch.Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    values, indices = aten.mode.default(x, dim, True)
    last = (x == values).cumsum(dim).argmax(dim, keepdim=True).reshape(indices.shape)
    return (values, last) if keepdim else (values.squeeze(dim), last.squeeze(dim))


_WITH_ONE_RESULT: dict[Any, Any] = {aten.sort.default: _sort, aten.sort.stable: _sort}
_WITH_ONE_RESULT |= {aten.kthvalue.default: _kthvalue, aten.mode.default: _mode}


def _check_boxes(images: torch.Tensor, boxes: torch.Tensor, scale: float) -> None:
    if not ((boxes[:, 0] > -1) & (boxes[:, 0] < len(images))).all():
        raise IndexError(f"a box names an image that is not among the {len(images)} of the batch")
    if not (boxes[:, 1:].abs() * scale <= _LARGEST_BOX * max(images.shape[2:])).all():
        raise ValueError("a box lies far outside its image")
