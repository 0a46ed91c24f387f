"""Write each random operator as a formula of uniform or normal noise."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from etx.graph.builder import PREFERS_FLOAT, keep_on_cpu, marking
from etx.graph.nodes import arguments, short_name
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall

aten = torch.ops.aten
SOURCES = (aten.rand.default, aten.randn.default)
# It gives float32 noise of a shape: normal if its second argument is true, and otherwise uniform from 0 to 1.
Draw = Callable[[Sequence[Any], bool], Tensor]


def _open(draw: Draw, shape: Sequence[Any]) -> Tensor:
    """Return uniform noise that is never 0 or 1. The runtime draws in float64, which may round up."""
    return draw(shape, False).clamp(2.0**-25, 1 - 2.0**-24)


def _exponential(draw: Draw, shape: Sequence[Any]) -> Tensor:
    return -_open(draw, shape).log()


def _integers(draw: Draw, shape: Sequence[Any], high: Any, low: Any = 0, **_: Any) -> Tensor:
    share = _open(draw, shape).double()
    if not isinstance(high - low, int) or high - low > 2**12:  # One float32 number has too few bits to be fair.
        share = ((share * 2**24).floor() + _open(draw, shape).double()) / 2**24
    return (share * (high - low)).long() + low


def _multinomial(draw: Draw, _shape: Any, self: Tensor, num_samples: int, replacement: bool, **_: Any) -> Tensor:
    if not replacement and num_samples > 1:  # The first to arrive, if each arrives at its own rate.
        return (self / _exponential(draw, self.shape)).topk(num_samples).indices
    totals = self.cumsum(-1)
    points = _open(draw, (*self.shape[:-1], num_samples)) * totals[..., -1:]
    return (totals[..., None, :] < points[..., None]).sum(-1)


def _dropout(draw: Draw, shape: Sequence[Any], input: Tensor, p: float, **_: Any) -> Tensor:
    return input * ((_open(draw, shape) < 1 - p).to(input.dtype) * (1 / (1 - p) if p < 1 else 0))


def _bernoulli(draw: Draw, shape: Sequence[Any], self: Tensor, p: Any = None, **_: Any) -> Tensor:
    return _open(draw, shape) < (self if p is None else p)


def _uniform(draw: Draw, shape: Sequence[Any], **given: Any) -> Tensor:
    return draw(shape, False).clamp(max=1 - 2.0**-24) * (given["to"] - given["from"]) + given["from"]


def _normal(draw: Draw, shape: Sequence[Any], mean: Any, std: Any, **_: Any) -> Tensor:
    return draw(shape, True) * std + mean


# Each takes a ``Draw``, the shape of the result, and the operator's arguments by name.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda draw, shape, **_: draw(shape, False).clamp(max=1 - 2.0**-24)),
    **dict.fromkeys(("randn", "randn_like"), lambda draw, shape, **_: draw(shape, True)),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    **{"uniform": _uniform, "normal": _normal, "bernoulli": _bernoulli, "multinomial": _multinomial},
    "dropout": _dropout,
    "randperm": lambda draw, shape, **_: draw(shape, False).topk(shape[0]).indices,
    "exponential": lambda draw, shape, lambd, **_: _exponential(draw, shape) / lambd,
    "log_normal": lambda draw, shape, **given: _normal(draw, shape, **given).exp(),
    "geometric": lambda draw, shape, p, **_: (_exponential(draw, shape) / -math.log1p(-p)).ceil(),
    "cauchy": lambda draw, shape, median, sigma, **_: median + sigma * (math.pi * (_open(draw, shape) - 0.5)).tan(),
}
OPERATORS = {
    getattr(packet, overload): formula
    for name, formula in _FORMULAS.items()
    for packet in (getattr(aten, name), getattr(aten, f"{name}_", None))
    for overload in (packet.overloads() if packet else ())
    if "out" not in overload.rpartition("_")[2]
}


def compute(operator: Any, draw: Draw, given: Mapping[str, Any]) -> Tensor:
    """Return what a random operator gives for these arguments, with the noise of ``draw``."""
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    shape = [given["n"]] if "n" in given else given.get("size")
    shape = torch.broadcast_shapes(*(x.shape for x in tensors)) if shape is None else shape
    result = OPERATORS[operator](draw, shape, **given)
    is_count = OPERATORS[operator] is _multinomial or not (tensors or result.is_floating_point())
    dtype = torch.int64 if is_count else tensors[0].dtype if tensors else torch.float32
    dtype = given["dtype"] if isinstance(given.get("dtype"), torch.dtype) else dtype
    result = result if result.dtype == dtype else result.to(dtype)
    return tensors[0].copy_(result) if operator.overloadpacket.__name__.endswith("_") else result


def _draw(shape: Sequence[Any], is_normal: bool) -> Tensor:
    with marking(_DRAWN):
        return SOURCES[is_normal](list(shape), dtype=torch.float32)


_DRAWN = "etx_noise"


def _is_random(node: Node) -> bool:
    given = arguments(node)
    is_idle = short_name(node) == "dropout" and not (given["train"] and given["p"])
    return not (is_idle or node.meta.get("custom", {}).get(_DRAWN) or node.meta["val"].is_complex())


def _rewrite(call: CapturedCall) -> Node:
    def traced(given: Mapping[str, Any]) -> Tensor:
        with marking(PREFERS_FLOAT):  # Calibration does not see how far noise can go.
            return compute(call.node.target, _draw, given)

    before = call.node.prev
    result = call.trace(traced, arguments(call.node))
    while (before := before.next) is not call.node:
        if before.target in SOURCES:
            keep_on_cpu(before)
    return result


REWRITE = CaptureRewrite(list(OPERATORS), _rewrite, where=_is_random)
