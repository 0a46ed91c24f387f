"""The cases are small operators and networks. Some have the arguments that backends tend to ignore."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

_SAMPLES = 3
Shape = tuple[int, ...]
_IMAGE, _ROWS, _TOKENS = (1, 4, 8, 8), (8, 16), (1, 8, 16)


class _Calls(nn.Module):
    """This module calls ``function(*inputs, **layers)``."""

    def __init__(self, function: Callable[..., Any], **layers: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.layers = nn.ModuleDict(layers)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs, **self.layers)


@dataclass(frozen=True)
class Case:
    """A case is a model with its inputs. Each input is the shape of normal noise, or a function that makes a tensor."""

    model: Callable[[], nn.Module]
    inputs: tuple[Shape | Callable[[], torch.Tensor], ...] = (_IMAGE,)
    has_dynamic_batch: bool = False


def _function(function: Callable[..., Any], *inputs: Shape | Callable[[], torch.Tensor]) -> Case:
    return Case(lambda: _Calls(function), inputs or (_IMAGE,))


def _conv(**arguments: Any) -> nn.Module:
    usual: dict[str, Any] = {"in_channels": 4, "out_channels": 4, "kernel_size": 3, "padding": 1}
    return nn.Conv2d(**usual | arguments)


def _norm() -> nn.Module:
    norm: Any = nn.BatchNorm2d(4)
    for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
        tensor.uniform_(0.5, 1.5)
    return norm


def _positive() -> torch.Tensor:
    return torch.rand(_IMAGE) * 3 + 1


def _attention(x: torch.Tensor, projection: nn.Module) -> torch.Tensor:
    query, key, value = (part.reshape(1, 8, 2, 8).transpose(1, 2) for part in projection(x).chunk(3, -1))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(_TOKENS)


def _classifier() -> nn.Module:
    features = (_conv(), nn.ReLU(), nn.MaxPool2d(2), _conv(out_channels=8, stride=2), nn.ReLU())
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(32, 24))


CASES: dict[str, Case] = {
    "add": _function(torch.add, _IMAGE, _IMAGE),
    "add-alpha": _function(lambda x, y: torch.add(x, y, alpha=3), _IMAGE, _IMAGE),
    "add-broadcast": _function(torch.add, _IMAGE, (1, 4, 1, 1)),
    "sub": _function(torch.sub, _IMAGE, _IMAGE),
    "mul": _function(torch.mul, _IMAGE, _IMAGE),
    "div": _function(torch.div, _IMAGE, _positive),
    "scalars": _function(lambda x: (x * 0.5 + 1).to(torch.float32)),
    "maximum": _function(torch.maximum, _IMAGE, _IMAGE),
    "abs-neg": _function(lambda x: -x.abs()),
    "relu": _function(F.relu),
    "hardtanh": _function(lambda x: F.hardtanh(x, -0.5, 0.8)),
    "leaky-relu": _function(lambda x: F.leaky_relu(x, 0.3)),
    "sigmoid": _function(torch.sigmoid),
    "tanh": _function(torch.tanh),
    "gelu": _function(F.gelu),
    "silu": _function(F.silu),
    "hardswish": _function(F.hardswish),
    "exp": _function(torch.exp),
    "log": _function(torch.log, _positive),
    "rsqrt": _function(torch.rsqrt, _positive),
    "softmax": _function(lambda x: x.softmax(-1), _ROWS),
    "mean": _function(lambda x: x.mean((2, 3), keepdim=True), (1, 64, 4, 4)),
    "sum": _function(lambda x: x.sum(1)),
    "max-pool": _function(lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg-pool": _function(lambda x: F.avg_pool2d(x, 2)),
    "upsample": _function(lambda x: F.interpolate(x, (16, 16), mode="nearest")),
    "pad": _function(lambda x: F.pad(x, (1, 2, 0, 1))),
    "cat": _function(lambda x, y: torch.cat([x, y], 1), _IMAGE, _positive),
    "slice-permute": _function(lambda x: x[:, 1:3, 2:].permute(0, 2, 3, 1).reshape(8, 12)),
    "bmm": _function(torch.bmm, (2, 8, 16), (2, 16, 8)),
    "linear": Case(lambda: nn.Linear(32, 16), ((8, 32),)),
    "conv1d": Case(lambda: nn.Conv1d(8, 8, 3), (_TOKENS,)),
    "conv2d": Case(_conv),
    "conv2d-strided": Case(lambda: _conv(out_channels=8, kernel_size=(3, 1), stride=2, padding=(1, 0), bias=False)),
    "conv2d-dilated": Case(lambda: _conv(dilation=2)),
    "conv2d-depthwise": Case(lambda: _conv(groups=4)),
    "conv2d-transposed": Case(lambda: nn.ConvTranspose2d(4, 2, 2, stride=2)),
    "batch-norm": Case(lambda: nn.Sequential(_conv(), _norm(), nn.ReLU6())),
    "layer-norm": Case(lambda: nn.LayerNorm(16), (_TOKENS,)),
    "embedding": Case(lambda: nn.Embedding(20, 16), (lambda: torch.randint(20, (1, 8)),)),
    "two-outputs": Case(lambda: _Calls(lambda x, conv: (y := conv(x), y.relu() + x), conv=_conv())),
    "residual": Case(lambda: _Calls(lambda x, a, b: (b(a(x).relu()) + x).relu(), a=_conv(), b=_conv())),
    "dense-block": Case(lambda: _Calls(lambda x, conv: torch.cat([F.relu(conv(x)), x], 1), conv=_conv())),
    "squeeze-excite": Case(lambda: _Calls(lambda x, a: x * a(x.mean((2, 3), True)).sigmoid(), a=nn.Conv2d(4, 4, 1))),
    "attention": Case(lambda: _Calls(_attention, projection=nn.Linear(16, 48)), (_TOKENS,)),
    "mlp": Case(lambda: nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)), ((8, 32),)),
    "classifier": Case(_classifier),
    "dynamic-batch": Case(lambda: nn.Sequential(nn.Linear(32, 16), nn.ReLU()), ((4, 32),), has_dynamic_batch=True),
}

# Left out of a quick run: other cases have their operators.
NOT_QUICK = {
    "add-broadcast",
    "conv2d-dilated",
    "two-outputs",
    "residual",
    "squeeze-excite",
    "attention",
    "mlp",
    "classifier",
}


def build(name: str) -> tuple[nn.Module, list[tuple[torch.Tensor, ...]], Any]:
    """Return a case's model, samples and dynamic shapes. They are the same on every call."""
    case = CASES[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = case.model().eval()
        samples = [
            tuple(item() if callable(item) else torch.randn(item) for item in case.inputs) for _ in range(_SAMPLES)
        ]
    return model, samples, ({0: torch.export.Dim("batch", max=8)},) if case.has_dynamic_batch else None
