"""The shared passes that put other operators in the place of those that a runtime or a backend lacks."""

import pytest
import torch
from torch import fft, nn
from torch.export import Dim
from torch.nn import functional

from etx.graph import op_name
from etx.testing import check_pass

WINDOW = torch.hamming_window(24)


def names(result):
    return {op_name(node).split(".")[1] for node in result.program.graph.nodes if "." in op_name(node)}


def written(z, other):
    z = z.clone()
    z[:, :2] = other[:, :2]
    z *= 2
    return z


COMPLEX = {
    "arithmetic": lambda z, a: [z * z.conj() + a, 1 - z, z / (z + 9), 2j * z, z**2, torch.exp(1j * a.tanh()), z.sgn()],
    "products": lambda z, a: [z @ z.mT, torch.einsum("ij,kj,j->ik", z, z, z[0]), functional.linear(z, z, z[:, 0])],
    "moves": lambda z, a: [torch.cat([z, a]), z.chunk(2, 1)[1], torch.where(a > 0, z, 1j), functional.pad(z, (1, 2))],
    "writes": lambda z, a: [written(z, z.flip(0)), torch.zeros(5, 70, dtype=z.dtype) + a, a.to(z.dtype), z.sum(1)],
    "transforms": lambda z, a: [fft.fft(z), fft.ifft(z, 8, 0, "ortho"), fft.fft(a), fft.ifft2(a), fft.fftshift(z)],
    "real ones": lambda z, a: [fft.rfft(a, 81), fft.irfft(z, 131), fft.irfftn(z, (4, 6)), fft.hfft2(z), fft.ihfft(a)],
    "spectrograms": lambda z, a: [
        torch.stft(a, 32, 7, 24, WINDOW, normalized=True, return_complex=True),
        torch.stft(z[0], 24, 1, window=WINDOW, center=False),
        torch.istft(z, 8, 3),
        torch.istft(z, 8, 2, 7, torch.ones(7) * 2, normalized=True, length=100),
        torch.istft(z, 5, 1, onesided=False, return_complex=True),
    ],
}


@pytest.mark.parametrize(("name", "kind"), [*(("complex", kind) for kind in COMPLEX), ("dft", "real ones")])
def test_complex_values_become_pairs(module_of, name, kind):
    def forward(_, a, b):
        return [
            torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in COMPLEX[kind](torch.complex(a, b), a)
        ]

    result = check_pass(f"common/{name}", module_of(forward), tuple(torch.randn(2, 5, 70)), atol=2e-3, rtol=1e-3)
    values = {op_name(node): node.meta.get("val") for node in result.program.graph.nodes}
    left = {key for key, value in values.items() if isinstance(value, torch.Tensor) and value.is_complex()}
    assert left <= ({"aten._fft_r2c.default"} if name == "complex" else set())
    assert not result.declined


def test_a_transform_of_any_length(module_of):
    model = module_of(lambda _, x: fft.irfft(fft.rfft(x, norm="ortho") * 1j, x.shape[1]))
    shapes, samples = {"x": {1: Dim("n", min=4, max=99)}}, [(torch.randn(2, n),) for n in (5, 6)]
    assert check_pass("common/complex", model, (torch.randn(2, 9),), dynamic_shapes=shapes, samples=samples).changed


def test_an_operator_with_no_form_for_pairs_is_named(module_of):
    model = module_of(lambda _, a: torch.linalg.matrix_exp(torch.complex(a, a).tanh()).real)
    assert "aten.tanh.default has no form" in check_pass("common/complex", model, (torch.rand(2, 2),)).declined[0]


MISSING = {
    "sorting": lambda x: [*x.round().sort(), x.round().argsort(dim=0, descending=True, stable=True), x.median(2)[0]],
    "ranks": lambda x: [x.median(), x.kthvalue(2, 1)[0], (x > 1).nonzero_static(size=9), x.histc(4, -1, 1)],
    "running": lambda x: [x.tanh().cumprod(3), *x.round().cummax(2), *x.cummin(1), x.logcumsumexp(-1)],
    "searching": lambda x: [
        torch.bucketize(x.round(), torch.arange(-2.0, 3), right=True),
        torch.searchsorted(x.round().abs().cumsum(3), x.round()),
    ],
    "pooling": lambda x: [
        functional.max_pool3d(x, 3, 2, 1, ceil_mode=True),
        functional.avg_pool3d(x, (2, 3, 2), padding=1, count_include_pad=False),
        functional.adaptive_avg_pool3d(x, (1, 2, 4)),
        functional.adaptive_max_pool2d(x, 4),
    ],
    "special": lambda x: [x.erfc(), x.tanh().mul(0.99).erfinv(), (x.abs() + 0.1).lgamma(), x.tanh().i0()],
    "counting": lambda x: [*x.tanh().round().unique(return_inverse=True, return_counts=True), x.round().mode(1)[0]],
    "decomposed": lambda x: [torch.addmv(x[0, 0, :, 0], x[0, 0], x[1, 1, 1]), x.quantile(0.3, 2), x.logaddexp2(-x)],
    "formulas": lambda x: [
        x.hypot(x * 2),
        x.tanh().exp2(),
        x.copysign(-x),
        x.fmax(x.log()),
        functional.bilinear(x, x, x[0, :, :1].expand(3, 7, 7)),
    ],
}
LACKED = "sort argsort median kthvalue nonzero_static histc cumprod cummax cummin logcumsumexp bucketize searchsorted "
LACKED += "max_pool3d avg_pool3d adaptive_avg_pool3d adaptive_max_pool2d hypot exp2 copysign fmax bilinear "
LACKED += "erfc erfinv lgamma i0 _unique2 mode addmv quantile logaddexp2"


@pytest.mark.parametrize("kind", MISSING)
def test_missing_kernels(module_of, kind):
    result = check_pass("common/missing-kernels", module_of(lambda _, x: MISSING[kind](x)), (torch.randn(2, 3, 6, 7),))
    assert result.changed
    assert not names(result) & set(LACKED.split())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ConvTranspose1d(4, 3, 16, 8, 4), (2, 4, 5)),
        (nn.ConvTranspose1d(4, 6, 3, 2, 1, output_padding=1, groups=2, bias=False), (1, 4, 5)),
        (nn.ConvTranspose1d(4, 3, 2, 3), (1, 4, 5)),
        (nn.ConvTranspose2d(4, 3, (5, 8), (4, 3), (1, 2), output_padding=(3, 0)), (2, 4, 3, 5)),
        (nn.Conv1d(2, 3, 9, 4, 3), (2, 2, 43)),
        (nn.Conv1d(2, 3, 3, dilation=2, padding="same"), (2, 9)),
    ],
    ids=str,
)
def test_convolutions_become_plain_ones(layer, shape):
    result = check_pass("common/conv2d", nn.Sequential(layer, nn.ReLU()), (torch.randn(shape),))
    assert {name for name in names(result) if "conv" in name} == {"conv2d"}
    for node in result.program.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default):
        assert max(node.args[3] if len(node.args) > 3 else [1]) == 1


@pytest.mark.parametrize("arguments", [(4, 2, 1), (3, 1, 1), (3, 2, 1, 1), (1, 1), (2, (2, 1))], ids=str)
def test_every_transposed_convolution_becomes_a_plain_one(arguments):
    result = check_pass("common/transposed", nn.ConvTranspose2d(4, 3, *arguments), (torch.randn(2, 4, 3, 5),))
    assert {name for name in names(result) if "conv" in name} == {"conv2d"}


@pytest.mark.parametrize("shape", [(2, 4, 9, 5, 6), (4, 7, 5, 6)])
def test_a_convolution_over_frames(shape):
    layer = nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 2), (1, 0, 1), (2, 1, 1), groups=2)
    for each in (layer, *(nn.Conv3d(4, 6, (2, 2, 3), padding=padding) for padding in ("same", "valid"))):
        assert "conv3d" not in names(check_pass("common/conv3d", each, (torch.randn(shape),)))


@pytest.mark.parametrize("settings", [(16, 8, 4), (4, 2, 1, 1), (3, 3), (4, 4, 5, 3)])
def test_a_strided_transposed_line_becomes_one_convolution(settings):
    model = nn.Sequential(nn.ConvTranspose1d(3, 5, *settings), nn.ReLU())
    found = names(check_pass("common/transposed-1d", model, (torch.randn(2, 3, 9),)))
    assert {name for name in found if "conv" in name} == {"conv2d"}


@pytest.mark.parametrize(("rows", "linears"), [(16, 1), (17, 2)])
def test_a_linear_of_constants_is_stored_unless_it_outgrows_the_weight(module_of, rows, linears):
    def forward(self, x):
        return self.layer(x) @ self.layer(self.table.weight.tanh()).T

    model = module_of(forward, layer=nn.Linear(16, 8), table=nn.Embedding(rows, 16))
    graph = check_pass("common/fold-products", model, (torch.randn(3, 16),)).program.graph
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)) == linears
