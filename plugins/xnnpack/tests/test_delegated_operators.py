"""Operators that XNNPACK lacks are rewritten into those that it has. The programs run on the real runtime."""

import math

import pytest
import torch
from torch import nn, randint, randn
from torch.nn import functional as F

import etx

SOURCE, TARGET = randint(0, 12, (2, 40), generator=torch.Generator().manual_seed(0))
CAUSAL = torch.ones(10, 10).triu(1).bool()


def assigned(x):
    y = x.clone()
    y[..., :2] = y[..., :2].tanh()
    y[:, 1] = 3
    return y


def rms_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).pow(-0.5)


def after_a_convolution(x):
    y = F.conv2d(x, torch.linspace(-1, 1, 144).reshape(12, 12, 1, 1))
    return [
        y.mean(1, True),
        y.amax((2, 3)),
        y.softmax(1),
        y.norm(dim=1),
        y.max(1)[0],
        y[:, :, ::2],
        y[:, 1::3],
        y.std((2, 3), keepdim=True),
    ]


POINTWISE = [torch.erf, torch.atan, torch.sign, torch.round, F.mish, F.softplus, F.logsigmoid, F.selu, F.softshrink]
POINTWISE += [
    lambda x: F.celu(x, 0.5),
    lambda x: x**3,
    lambda x: x % 1,
    lambda x: x.atan2(x.transpose(0, 0) - 1),
    lambda x: x.lerp(-x, 0.7),
]
POINTWISE += [
    lambda x: (x.abs() + 1e-3).log10(),
    lambda x: x.abs().log1p(),
    lambda x: x.tanh().mul(0.9).acos(),
    rms_norm,
]
REDUCTIONS = [
    lambda x, f=function, axes=axes: f(x, axes)
    for function in (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.var)
    for axes in (-1, 1, (0, 2))
]
REDUCTIONS += [
    torch.sum,
    torch.max,
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1),
    lambda x: F.normalize(x, dim=2),
]
REDUCTIONS += [lambda x, f=f: f(x.flatten()[:2048], -1) for f in (torch.sum, torch.mean, torch.amax)]
REDUCTIONS += [lambda x: x.reshape(-1, 80).amin(-1), lambda x: F.cosine_similarity(x, x + 1, -1), after_a_convolution]
MOVES = [
    *(lambda x: F.unfold(x, 3, padding=1), lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (3, 2)), assigned),
    *(lambda x: x.unfold(2, 5, 2), lambda x: x[..., 1::3], lambda x: x[:, ::2], lambda x: x.roll((2, -3), (1, 3))),
    *(lambda x, mode=mode: F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
    *(lambda x: x.repeat(2, 1, 1, 3), lambda x: x.repeat_interleave(2, -1), lambda x: F.interpolate(x, scale_factor=2)),
    *(lambda x: x[:, [2, 3, 4, 0]], lambda x: x[:, :3].flip(1), lambda x: F.max_pool1d(x[0], 3, 2, 1)),
    *(lambda x, f=f, k=k: f(x[..., 1:], k) for f in (torch.tril, torch.triu) for k in (-1, 0, 1)),
]
WINDOWS = [
    lambda x: F.fold(x.reshape(2, 12 * 9, 10), (9, 4), 3, padding=1, stride=2),
    *(
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: F.avg_pool1d(x[0], 4, 2, 2),
    ),
    *(lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), lambda x: F.adaptive_avg_pool2d(x, (4, 3))),
    lambda x: F.interpolate(x.flatten(1)[None], scale_factor=1.5, mode="linear", align_corners=True),
    lambda x: F.interpolate(x[None], (5, 20, 7), mode="trilinear"),
    lambda x: (x.mT @ x).masked_fill(CAUSAL, -1e4).softmax(-1),
]
LOOKUPS = [
    lambda x: torch.zeros_like(x).index_add(1, TARGET, x[:, SOURCE]),
    lambda x: x.index_reduce(1, TARGET, x[:, SOURCE], "amin"),
    *(lambda x: x.flip(-1), lambda x: x[:, SOURCE.reshape(5, 8)], lambda x: x[:, SOURCE, :, TARGET % 10]),
]


def exported(module_of, functions):
    model = module_of(lambda _, x: [function(x) for function in functions])
    result = etx.export(model, (randn(2, 12, 9, 10),), "xnnpack/fp32")
    left = {entry["op"].split(".")[1] for entry in result.manifest["delegation"]["fallback"]}
    return model, etx.Program(result.buffer, result.manifest), left


@pytest.mark.parametrize(
    "functions", [POINTWISE, REDUCTIONS, WINDOWS, LOOKUPS], ids=["pointwise", "reductions", "windows", "lookups"]
)
def test_arithmetic_stays_in_the_delegate(module_of, functions):
    model, program, left = exported(module_of, functions)
    assert left <= ({"index_select"} if functions is LOOKUPS else set())
    for x in (randn(2, 12, 9, 10) * 8, randint(-5, 6, (2, 12, 9, 10)) / 2, randn(2, 12, 9, 10) / 1000):
        torch.testing.assert_close(program(x), model(x), rtol=2e-4, atol=1e-5 * float(x.abs().max() + 1) ** 2)


def test_moves_stay_in_the_delegate_and_keep_an_infinity_in_its_place(module_of):
    model, program, left = exported(module_of, MOVES)
    assert not left
    x = randn(2, 12, 9, 10).masked_fill(torch.rand(2, 12, 9, 10) < 0.1, -math.inf)
    torch.testing.assert_close(program(x), model(x), rtol=1e-6, atol=1e-6)


def test_a_small_softplus_keeps_its_digits(module_of):
    model, program, _ = exported(module_of, [F.softplus, lambda x: x.clamp(max=9).exp().log1p()])
    x = torch.linspace(-60, 5, 2160).reshape(2, 12, 9, 10)
    torch.testing.assert_close(program(x), model(x), rtol=1e-5, atol=0)


def test_inverse_functions_are_infinite_at_their_ends(module_of):
    functions = [torch.erfinv, torch.atanh, torch.log1p, lambda x: torch.special.ndtri((x + 1) / 2)]
    model, program, _ = exported(module_of, [lambda x, f=f: f(x.clamp(-1, 1)).clamp(-9, 9) for f in functions])
    x = randint(-4, 5, (2, 12, 9, 10)) / 4
    torch.testing.assert_close(program(x), model(x))


def test_a_logarithm_before_a_floor_stays_exact(module_of):
    model, program, left = exported(module_of, [lambda x: (x.abs() + 1).log10().floor()])
    x = (10.0 ** randint(0, 7, (2, 12, 9, 10))) - 1
    assert left == {"log10"}
    assert torch.equal(program(x)[0], model(x)[0])


def test_an_rms_norm_with_a_power_is_one_partition(module_of):
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    model = module_of(
        lambda self, x: self.layers[2](rms_norm(self.layers[1](rms_norm(self.layers[0](x))))), layers=layers
    )
    delegation = etx.export(model, (randn(1, 5, 16),), "xnnpack/fp32").manifest["delegation"]
    assert (delegation["partitions"], delegation["fallback"]) == (1, [])


def test_layers_after_a_selection_are_delegated_even_if_it_is_empty(module_of):
    head = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2), nn.Flatten(), nn.Linear(72, 3))
    model = module_of(lambda self, x: self.head(x[x[:, 0, 0, 0] > 0]), head=head)
    result = etx.export(model, (randn(6, 2, 5, 5),), "xnnpack/fp32")
    assert not {entry["op"] for entry in result.manifest["delegation"]["fallback"]} & {
        "aten.convolution.default",
        "aten.addmm.default",
    }
    program = etx.Program(result.buffer, result.manifest)
    for x in (randn(6, 2, 5, 5), torch.rand(6, 2, 5, 5), -torch.rand(6, 2, 5, 5)):
        torch.testing.assert_close(program(x), model(x))
