"""Random weights with which a model behaves more like a trained one: every layer counts, and its outputs vary.

Default initializations are made to start training from. With them a branch may be nothing, attention is even, and
values die out with depth, so the outputs are nearly constant and would hide an export's faults.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = {functional.linear, functional.conv1d, functional.conv2d, functional.conv3d, functional.conv_transpose2d}
# A batch norm's result is this far above 0. Around 0, each rectifier would make small errors 1.7 dB larger.
_SHIFT = 1.0
# A layer learns this many directions, by this share of its weights' size. With less, deep models are far more sensitive
# to rounding than trained ones. With fewer directions or a larger step, all that is left of a sample is one number.
_DIRECTIONS, _STEP = 8, 0.2


@torch.no_grad()
def wake(model: torch.nn.Module) -> None:
    """Give a size to the parameters that start at or near 0."""
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-3 or (parameter.dim() == 1 and not parameter.any()):
            parameter.normal_(0, 0.05 if name.endswith("bias") else 0.3)
        elif parameter.dim() in (2, 3):
            parameter *= (parameter.shape[-1] ** -0.5 / _rms(parameter)).clamp_min(1)


@torch.no_grad()
def settle(model: torch.nn.Module, samples: Sequence[dict[str, Any]]) -> None:
    """In one run, give each layer results of size 1 (Mishkin and Matas, 2016), and each batch norm its statistics."""
    try:
        batch = {key: _joined([sample[key] for sample in samples]) for key in samples[0]}
        _run(model, batch, len(samples))
    except Exception:  # The model takes no batches.
        _run(model, samples[-1], 1)


def variation(outputs: Sequence[Sequence[torch.Tensor]]) -> float:
    """The share of an output's size that differs between samples: the least, of the float outputs that do at all."""
    shares = []
    for values in zip(*outputs, strict=True):
        if values[0].is_floating_point():
            common = min(value.numel() for value in values)  # A detector finds more boxes in some.
            rows = torch.stack([value.flatten()[:common] for value in values]).double()
            if not rows.eq(rows[0]).all():
                shares.append(float(_rms(rows - rows.mean(0)) / _rms(rows)))
    return min(shares, default=0.0)


def classes(outputs: Sequence[Sequence[torch.Tensor]]) -> int | None:
    """How many different ones a classifier gives the samples."""
    return len({int(own[0].argmax()) for own in outputs}) if [x.dim() for x in outputs[0]] == [2] else None


def _joined(values: list[Any]) -> Any:
    return [item for value in values for item in value] if isinstance(values[0], list) else torch.cat(values)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()


def _rows(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])


def _run(model: torch.nn.Module, batch: dict[str, Any], count: int) -> None:
    with contextlib.ExitStack() as hooks:
        for norm in model.modules():
            if getattr(norm, "running_var", None) is not None:
                hooks.enter_context(norm.register_forward_pre_hook(_measure))
        with _Scaling(count) as scaling:
            model(**batch)
        scaling.centre_last()


def _measure(norm: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    rows = inputs[0].transpose(0, 1).flatten(1)
    if rows.shape[1] < 8:
        norm.running_var.fill_(float(rows.square().mean()) + 1e-12)
        return
    variances = rows.var(1)
    norm.running_var.copy_((variances + variances.mean()) / 2 + 1e-12)  # There are few rows to go by.
    norm.running_mean.copy_(rows.mean(1) - _SHIFT * norm.running_var.sqrt())


class _Scaling(TorchFunctionMode):
    """Fits the weight of each linear and convolution to its input, when it is first used."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self._done = count, set[torch.Tensor]()
        self._last: tuple[Any, torch.Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            x, weight, bias = given["input"], given["weight"], given.get("bias")
            if isinstance(weight, torch.nn.Parameter) and weight not in self._done:
                self._done.add(weight)
                others = {key: value for key, value in kwargs.items() if key not in ("input", "weight", "bias")}

                def product(own: torch.Tensor) -> torch.Tensor:
                    return func(x, own, None, *args[3:], **others)

                axis, self._last = -1 if func is functional.linear else 1, None
                self._learn(product, weight, axis)
                self._scale(product(weight), weight, bias, axis)
        return func(*args, **kwargs)

    def _learn(self, product: Callable[[torch.Tensor], torch.Tensor], weight: torch.Tensor, axis: int) -> None:
        """One step of Hebb's rule. A trained layer passes on what its inputs vary in more than it does noise."""
        with torch.enable_grad():
            result = product(own := weight.detach().requires_grad_())
            rows = result if len(result) == self._count > 1 else _rows(result, axis)
            (step,) = torch.autograd.grad(rows, own, rows - rows.mean(0))
        if _rms(step) > 0:
            left, sizes, right = torch.svd_lowrank(step.flatten(1), min(_DIRECTIONS, *step.flatten(1).shape))
            step = (left * (sizes > sizes[0] * 1e-4) @ right.T).reshape(step.shape)
            weight += step * (_STEP * _rms(weight) / _rms(step))

    def _scale(self, result: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, axis: int) -> None:
        rows = _rows(result, axis)
        if not (size := _rms(rows)) > 0:
            return
        has_bias, spread = isinstance(bias, torch.nn.Parameter), _rms(rows - rows.mean(0))
        # After pooling, most of a value is common to all samples.
        is_pooled = has_bias and len(rows) == self._count and spread > size / 100
        size = spread if is_pooled else size
        weight /= size
        if has_bias and spread > 0:
            self._last = bias, -rows.mean(0) / size
            if is_pooled:
                self.centre_last()

    def centre_last(self) -> None:
        """Let the bias of the latest layer take the mean off its results. Else one class would always win."""
        if self._last:
            self._last[0].add_(self._last[1])
        self._last = None
