"""Make what ``torch.export`` needs of a TorchScript module."""

from __future__ import annotations

from typing import Any

import torch

from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall


def restore_parameters(module: torch.nn.Module) -> None:
    """A copy of a TorchScript module has plain tensors for its parameters, which ``torch.export`` refuses."""
    for part in (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)):
        for name, value in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(value.detach(), value.requires_grad))


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> torch.Tensor:
    stride, padding, dilation, is_transposed, extra, groups = settings[:6]
    if is_transposed:
        return getattr(torch, f"conv_transpose{weight.dim() - 2}d")(
            x, weight, bias, stride, padding, extra, groups, dilation
        )
    return getattr(torch, f"conv{weight.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _rewrite(call: CapturedCall) -> Any:
    return call.trace(_convolution, *call.node.args)


# ``torch.jit.trace`` records every convolution as this operator, which no pass, quantizer or backend knows.
REWRITE = CaptureRewrite(["aten._convolution.default", "aten._convolution.deprecated"], _rewrite)
