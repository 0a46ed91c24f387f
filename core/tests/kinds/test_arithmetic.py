"""Integers and sizes are computed as PyTorch and Python compute them."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import etx
from etx_builtins.workarounds import arithmetic

DIVISORS = torch.tensor([[3, -5, 7, 11], [-2, 9, -13, 4], [5, 6, -1, 12], [1, -3, 2, -11]])


def on_integers(_, x, y):
    large = torch.iinfo(x.dtype).max // 8
    return {
        "remainders": [x % 7, x % large, x % y, 7 % y, x % y[0, 1], x.fmod(7), x.fmod(y), x % y.long()],
        "quotients": [x // 7, x // y, *(x.div(by, rounding_mode=mode) for by in (7, y) for mode in ("floor", "trunc"))],
        "sums": [x.sum(), x.sum(1), x.sum(-2, keepdim=True), x.sum(1, dtype=x.dtype), x.cumsum(1), x.prod(1), x @ y],
        "means": [(x % 2**6).double().add(2.0**30).sum(1).long(), (x % 2**6).double().add(2.0**30).mean(0).long()],
        "powers": [x**0, x**1, x**2, x**5, 3 ** y.abs(), y**y],
        "comparisons": [
            x == large,
            y == y[0, 0].long() + 256,
            x > large,
            x <= large,
            x.clamp(max=large),
            x.amax(1),
            x.argmin(0),
        ],
        "others": [x.floor(), x.ceil(), x.trunc(), x << 2, x >> y.abs() % 7, x * 3 + large, large - x],
    }


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_integer_operators_are_exact(portable, module_of, dtype):
    model, y, large = module_of(on_integers), DIVISORS.to(dtype), torch.iinfo(dtype).max // 8
    _, program = portable(model, (torch.randint(3, 30, (4, 4), dtype=dtype), y.abs()))
    x = (torch.tensor([[1, 1, 1, -1], [-1, 0, 0, 0], [3, 0, 1, 0], [0, -5, 0, 1]]) * large + DIVISORS.T // 3).to(dtype)
    torch.testing.assert_close(program(x, y), model(x, y), rtol=0, atol=0)


def test_arguments_that_an_older_kernel_refuses(portable, module_of):
    def forward(_, x):
        counted = x[0, :1] + torch.arange(False, True, True, dtype=torch.int64)
        return x.narrow_copy(-1, 1, 2), x.log_softmax(0, torch.float64), x[0, 0].double().log_softmax(0), counted

    _, program = portable(model := module_of(forward), (torch.randn(3, 4),))
    torch.testing.assert_close(program(x := torch.randn(3, 4) * 500), model(x))


def of_sizes(_, x):
    n = x.shape[0]
    sizes = [-n % 4, n % -4, (3 - n) % n, (n - 2) % 5, -(-n // 4), (5 - n) // 3, n // -3, math.ceil(n / 4)]
    sizes += [math.floor(n / -4), math.trunc(n * -0.3), round(n / 2), n * 10**9]
    return [x[:1].long() * 0 + size for size in sizes], nn.functional.pad(x, (0, -n % 4))


def test_sizes_are_computed_as_in_python(portable, module_of):
    model = module_of(of_sizes)
    _, program = portable(model, (torch.randn(13),), dynamic_shapes=({0: Dim.DYNAMIC(min=1, max=64)},))
    for x in map(torch.randn, range(1, 65)):
        torch.testing.assert_close(program(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "probe"),
    [(lambda x: (x - 2) % 7, "small integers of either sign"), (lambda x: x.sum(1) - 4 * x[:, 0], "large integers")],
)
def test_a_probe_finds_what_the_kernels_get_wrong(portable, module_of, monkeypatch, function, probe):
    monkeypatch.setattr(arithmetic, "make_exact", lambda program: None)
    with pytest.raises(etx.VerificationError, match=probe):  # If not, ExecuTorch has mended that kernel.
        portable(module_of(lambda _, x: function(x)), (torch.randint(3, 30, (4, 4)),))


@pytest.mark.parametrize(("buckets", "probes"), [(None, 2), (9, 4)], ids=["ids", "hashed ids"])
def test_indices_get_only_values_that_the_model_takes(portable, module_of, buckets, probes):
    def forward(self, ids):
        return self.table(ids % buckets if buckets else ids + 1), ids.sum()

    result, _ = portable(module_of(forward, table=nn.Embedding(9, 2)), (torch.tensor([3, 7, 5]),))
    assert len(result.manifest["verification"]["coverage"]["values"]) == probes
