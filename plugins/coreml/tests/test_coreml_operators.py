"""Each operator goes through a real conversion, and the saved MIL program must give PyTorch's result.

PyTorch computes the reference, so the evaluator cannot hide a wrong conversion. A case that Core ML gets wrong falls
back to the CPU and fails here for that.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx

IMAGE, ROWS = (2, 4, 6, 8), (3, 8)


class Cases(nn.Module):
    """Each case is a module of its own, so that the manifest names the one that fell back."""

    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleDict({name: Case(function) for name, function in cases.items()})

    def forward(self, x, y, index):
        return {name: case(x, y, index) for name, case in self.cases.items()}


class Case(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, index):
        return self.function(x) if isinstance(self.function, nn.Module) else self.function(x, y, index)


def trained(norm):
    for tensor in (*norm.parameters(), *(x for x in norm.buffers() if x.is_floating_point())):
        tensor.data.uniform_(0.5, 1.5)
    return norm


def unary(*names, of=lambda x: x):
    return {name: lambda x, y, i, name=name: getattr(torch, name)(of(x)) for name in names}


def binary(*names):
    return {name: lambda x, y, i, name=name: getattr(torch, name)(x, y) for name in names}


def elementwise():
    return {
        **unary("abs", "neg", "sign", "ceil", "floor", "round", "trunc", "exp", "expm1", "erf", "square", "sigmoid"),
        **unary("sin", "cos", "atan", "sinh", "cosh", "tanh", "exp2"),
        **unary("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal", of=lambda x: x.abs() + 0.01),
        **unary("asin", "acos", "atanh", "tan", of=lambda x: x.clamp(-0.9, 0.9)),
        **binary("add", "sub", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"),
        "div": lambda x, y, i: x / (y.abs() + 1),
        "floor_divide": lambda x, y, i: torch.div(x, 0.5, rounding_mode="floor"),
        "remainder": lambda x, y, i: x % 2,
        "alpha": lambda x, y, i: torch.add(x, y, alpha=3) - torch.sub(x, y, alpha=0.5),
        "numbers": lambda x, y, i: (1 - x) * 2 / 3 + x**3 + 2 ** x.clamp(max=4),
        "logical": lambda x, y, i: (((x > 0) & (y > 0)) | ~(x > y)) ^ (y < 1),
        "where": lambda x, y, i: torch.where(x > y, x, 2.0).masked_fill(y > 1, -3),
        "casts": lambda x, y, i: (x.clamp(-9, 9) * 3).int().float() + x.relu().bool(),
        "clamp": lambda x, y, i: x.clamp(min=y) + x.clamp(-1, 0.5) + x.clamp(min=0.1),
        "like": lambda x, y, i: torch.full_like(x, 2) * torch.ones_like(y) + x,
        **{
            module.__name__: module()
            for module in (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.ELU, nn.SELU, nn.CELU, nn.Mish, nn.Softplus)
        },
        **{module.__name__: module() for module in (nn.Hardswish, nn.Hardsigmoid, nn.Softsign, nn.LeakyReLU, nn.GLU)},
        "tanh_gelu": nn.GELU("tanh"),
        "sharp_softplus": nn.Softplus(3),
        "prelu": trained(nn.PReLU(4)),
    }


def layers():
    grid = lambda y: y[:, :2].permute(0, 2, 3, 1).clamp(-2, 2)  # noqa: E731
    return {
        "linear": nn.Linear(8, 5),
        "matmul": lambda x, y, i: x @ y.mT + torch.bmm(x[0], y[1].mT) + x[0, 0] @ y[0, 0].T,
        "addmm": lambda x, y, i: torch.addmm(x[0, 1, :, :6], x[0, 0], y[0, 0].T, beta=2, alpha=0.5),
        "einsum": lambda x, y, i: torch.einsum("nchw,ndhw->ncd", x, y),
        "conv": nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        "conv_same": nn.Conv2d(4, 6, 4, padding="same"),
        "conv_reflect": nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
        "conv1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 2, 1)),
        "conv3d": nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2, padding=1)),
        "transposed": nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2),
        "transposed_uneven": nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
        "transposed1d": nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 2, 4, 3)),
        "max_pool": nn.MaxPool2d(3, 2, 1),
        "max_pool_ceil": nn.MaxPool2d(3, 2, ceil_mode=True),
        "avg_pool": nn.AvgPool2d(3, 2, 1),
        "avg_pool_unpadded": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "avg_pool_ceil": nn.AvgPool2d(3, 2, ceil_mode=True, count_include_pad=False),
        "global_pool": nn.AdaptiveAvgPool2d(1),
        "adaptive_pool": nn.AdaptiveAvgPool2d((4, 3)),
        "batch_norm": trained(nn.BatchNorm2d(4)),
        "layer_norm": trained(nn.LayerNorm((6, 8))),
        "rms_norm": trained(nn.RMSNorm(8, 1e-3)),
        "group_norm": trained(nn.GroupNorm(2, 4)),
        "instance_norm": trained(nn.InstanceNorm2d(4, affine=True)),
        "normalize": lambda x, y, i: F.normalize(x, dim=1),
        "softmax": lambda x, y, i: x.softmax(1) + x.log_softmax(-1),
        "nearest": nn.Upsample(scale_factor=(2, 3)),
        "nearest_fractional": nn.Upsample((9, 5)),
        "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
        "bilinear_corners": nn.Upsample((9, 11), mode="bilinear", align_corners=True),
        "bilinear_smaller": nn.Upsample((4, 5), mode="bilinear"),
        "shuffle": nn.Sequential(nn.PixelShuffle(2), nn.ReLU(), nn.PixelUnshuffle(4)),
        "sample": lambda x, y, i: F.grid_sample(x, grid(y), align_corners=False),
        "sample_border": lambda x, y, i: F.grid_sample(x, grid(y), padding_mode="border", align_corners=True),
    }


def movement():
    return {
        "reductions": lambda x, y, i: x.sum((1, 3)) + x.mean((1, -1)) + x.amax((1, 3)) + x.amin((1, 3)),
        "whole": lambda x, y, i: x.mean() + x.sum() + x.max() + y.min(),
        "extremes": lambda x, y, i: (*x.max(1), *x.min(-1, keepdim=True), x.argmax(2), x.argmin(0)),
        "variance": lambda x, y, i: x.var(-1) + x.std(-1, correction=0),
        "any": lambda x, y, i: (x > 1).any(1) & (y > -1).all(1),
        "product": lambda x, y, i: x.clamp(-2, 2).prod(1),
        "cumsum": lambda x, y, i: x.cumsum(2),
        "topk": lambda x, y, i: x.topk(3, 2)[0] + x.topk(3, 2, largest=False)[0],
        "slices": lambda x, y, i: x[1, 1:, ::2, -3:] + y[-1, :3, 1:4, 2:5],
        "element": lambda x, y, i: x[0, 1, 2, 3] * y[1, 0, 0, 0],
        "joins": lambda x, y, i: torch.stack([torch.cat([x, y], 1), torch.cat([y, x], 1)], 2),
        "splits": lambda x, y, i: (*x.split([1, 3], 1), *y.chunk(2, -1), *x.unbind(0)),
        "views": lambda x, y, i: x.permute(3, 0, 2, 1).reshape(8, 1, -1).squeeze(1).T.unsqueeze(0) + 1,
        "six_axes": lambda x, y, i: x.view(2, 2, 2, 2, 3, 2, 4).permute(5, 0, 3, 1, 6, 4, 2).reshape(8, -1) + 1,
        "expand": lambda x, y, i: x[:, :1].expand(3, -1, 4, -1, -1) + y[:, :2].repeat(1, 2, 1, 1),
        "flip_roll": lambda x, y, i: x.flip(1, 3) + y.roll((1, -2), (2, 3)),
        "pads": lambda x, y, i: F.pad(x, (1, 2, 0, 1), value=3) + F.pad(y, (2, 1, 1, 0), "replicate"),
        "crop": lambda x, y, i: F.pad(x, (-1, 2, 0, -1)),
        "triangle": lambda x, y, i: x.triu(1) + y.tril(),
        "embedding": lambda x, y, i: F.embedding(i, x[0, 0]) + y[0, 0].index_select(0, i),
        "index": lambda x, y, i: (x[:, i], x[:, i, i], y[0, 0][i]),
        "gather": lambda x, y, i: x.gather(3, i.expand(2, 4, 6, 3)),
        "scatter": lambda x, y, i: x.scatter(3, i.expand(2, 4, 6, 3), 5.0),
        "scatter_add": lambda x, y, i: x.scatter_add(3, i.expand(2, 4, 6, 3), y[..., :3]),
        "index_put": lambda x, y, i: x[0, 0].index_put((i, i), y[0, 0, 0, :3], accumulate=True),
        "index_add": lambda x, y, i: x.index_add(2, i, y[:, :, :3]),
        "slice_scatter": lambda x, y, i: x.slice_scatter(y[:, :2], 1, 1, 3).select_scatter(y[0], 0, 1),
        "one_hot": lambda x, y, i: F.one_hot(i, 5).float(),
    }


def samples(count=2):
    return [(torch.randn(IMAGE), torch.randn(IMAGE), torch.randperm(4)[:3]) for _ in range(count)]


def fallen_back(manifest):
    return {module: item["reason"] for item in manifest["delegation"]["fallback"] for module in item["modules"]}


@pytest.mark.parametrize(("cases", "target"), [(elementwise, 15), (layers, 17), (movement, 18)])
@pytest.mark.parametrize("runner", ["coreml/mil", pytest.param("executorch", marks=pytest.mark.hardware)])
def test_core_ml_takes_each_operator_and_gives_pytorchs_result(cases, target, runner):
    given = samples()
    manifest = etx.export(
        Cases(cases()).eval(), given[0], "coreml/fp32", options={"target": target}, evaluation=given, runner=runner
    ).manifest
    assert fallen_back(manifest) == {}
    assert manifest["verification"]["status"] == "passed"
    assert manifest["verification"]["sqnr_db"] > 90


@pytest.mark.parametrize("cases", [layers, movement])
def test_each_operator_in_float16_with_dynamic_sizes(cases, export, sqnr):
    """Here an operator may fall back, but none may fail the export or be wrong."""
    fixed = {
        "conv1d",
        "transposed1d",
        "addmm",
        "six_axes",
        "gather",
        "scatter",
        "scatter_add",
        "slice_scatter",
        "splits",
    }
    model = Cases({name: case for name, case in cases().items() if name not in fixed}).eval()
    sizes = {0: torch.export.Dim("batch", min=2, max=5)}
    saved = export(model, samples(), dynamic_shapes=(sizes, sizes, None), options={"target": 18}, verify=False)
    given = (
        torch.randn(4, *IMAGE[1:]).half().float(),
        torch.randn(4, *IMAGE[1:]).half().float(),
        torch.tensor([3, 0, 2]),
    )
    expected, actual = (torch.utils._pytree.tree_leaves(run(*given)) for run in (model, saved.load()))
    assert min(map(sqnr, expected, actual)) > 45
    assert len(fallen_back(saved.manifest)) <= 4
