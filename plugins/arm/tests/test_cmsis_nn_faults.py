"""No saved program calls CMSIS-NN with arguments on which it differs from the Python forms that are verified.

The conditions here were found by running the library, built for an M55 and an M4, under QEMU.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import schema
from torch import nn

import etx
from etx._compat import executorch_compat


class Branches(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def calls(result, *kernels):
    """The arguments of each call of these kernels, by name. A tensor is given as its shape."""
    (plan,) = executorch_compat.read_program(result.buffer).program.execution_plan

    def read(index):
        value = plan.values[index].val
        if isinstance(value, schema.IntList):
            return [read(item) for item in value.items]
        return value.sizes if isinstance(value, schema.Tensor) else getattr(value, "int_val", None)

    found = []
    for step in (item.instr_args for item in plan.chains[0].instructions):
        name = plan.operators[step.op_index].name if isinstance(step, schema.KernelCall) else ""
        if name in [f"cortex_m::{kernel}" for kernel in kernels]:
            declared = getattr(torch.ops.cortex_m, name.partition("::")[2]).out._schema.arguments
            found.append(SimpleNamespace(**{a.name: read(i) for a, i in zip(declared, step.args, strict=False)}))
    return found


def convolutions(result):
    return calls(result, "quantized_conv2d_nhwc", "quantized_depthwise_conv2d_nhwc")


def assert_rows_are_sound(result, count):
    assert len(convolutions(result)) == count
    for call in convolutions(result):
        (_, height, width, channels), (_, rows, kernel, _) = call.input, call.weight
        stride, (above, pad) = call.stride[1], call.padding
        if height == rows == call.dilation[1] == 1 and stride * channels % 4 == 0:
            assert above == 0
            assert (width + 2 * pad - kernel) % stride == 0
            assert pad == 0 or stride == 1 or pad % stride == 1


@pytest.fixture
def checked(export, tmp_path):
    """Export a model that gives a list, and compare each result of the saved program with the model's."""

    def run(model, shape, recipe="cortex-m55-int8", **arguments):
        torch.manual_seed(0)
        result = export(model.eval(), x := torch.randn(shape), recipe, **arguments)
        for got, wanted in zip(etx.load(result.save(tmp_path / "a.pte"))(x), model(x), strict=True):
            assert got.shape == wanted.shape
            assert (got - wanted).norm() <= 0.05 * wanted.norm()
        return result

    return run


@pytest.fixture(autouse=True)
def same_weights():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("core", "shape", "windows"),
    [
        ("m55", (2, 4, 32), [(3, 2, 1), (3, 2, 0), (6, 2, 2), (7, 3, 3), (4, 2, 1), (1, 2, 0)]),
        ("m85", (1, 1, 64), [(9, 4, 4), (10, 4, 0), (8, 4, 2)]),  # These are lowered as depthwise convolutions.
        ("m55", (1, 4, 1, 16), [((1, 3), 2, 1), (1, 1, 1), ((1, 3), (2, 2), (0, 1))]),
        ("m55", (1, 4, 1, 1), [((1, 3), 2, (0, 2)), (1, 2, (0, 2))]),
    ],
)
def test_heliums_function_for_one_row_gets_only_what_it_computes_rightly(checked, core, shape, windows):
    layer = nn.Conv1d if len(shape) == 3 else nn.Conv2d
    model = Branches(layer(shape[1], 8, *window) for window in windows)
    assert_rows_are_sound(checked(model, shape, f"cortex-{core}-int8"), len(windows))


def test_so_it_does_beside_an_npu(export):
    model = nn.Sequential(nn.Conv1d(4, 8, 3, 2, 1), nn.ReLU(), nn.Conv1d(8, 4, 1)).eval()
    result = export(model, (1, 4, 32), "ethos-u55-int8", keep_on_cpu=["[01]"], options={"core": "cortex-m55"})
    assert_rows_are_sound(result, 1)
    assert result.manifest["verification"]["sqnr_db"] > 25


@pytest.mark.parametrize(
    ("core", "shape", "windows"),
    [
        ("m4", (1, 4, 16), [(1, 2), (2, 3), (4, 2, 1), (3, 1, 3)]),
        ("m55", (2, 4, 5, 6), [(1, 2), (2, (1, 3)), (2, (3, 1)), (4, 2, 1), (3, 2, 1, 1), (3, 2, 2), (3, 1, 1)]),
        ("m55", (1, 20, 5, 6), [(1, 2), (3, 2, 3), (3, 1, (0, 3)), (3, 3, 1), (4, 2, 1)]),
    ],
)
def test_a_transposed_convolution_stays_inside_its_buffers(checked, core, shape, windows):
    layer = nn.ConvTranspose1d if len(shape) == 3 else nn.ConvTranspose2d
    result = checked(Branches(layer(shape[1], 4, *window) for window in windows), shape, f"cortex-{core}-int8")
    found = calls(result, "quantized_transpose_conv2d_nhwc")
    assert len(found) == len(windows)
    for call in found:
        (filters, height, width, channels), (down, across), (above, beside) = call.weight, call.stride, call.padding
        if channels > 16 and max(down, across) <= 2:  # It runs as a plain convolution with the kernel reversed.
            assert above < height
            assert beside < width
            assert call.scratch[0] >= 4 * height * width * channels
            assert call.output_scratch[0] >= filters * height * width * channels
        else:
            assert above % down == 0
            assert call.input[1] * down - above <= call.out[1]  # The rows that are written as the input is read.
            columns = (call.input[2] - 1) * across + max(width, across)
            assert call.scratch[0] >= 4 * filters * columns * max(height, down)


def test_a_long_signal_is_convolved_in_strips(checked):
    result = checked(Branches([nn.Conv1d(2, 2, 5, 2, 2, groups=2), nn.Conv1d(2, 3, 3, dilation=2)]), (1, 2, 40_000))
    assert len(convolutions(result)) == 4
    assert all(max(call.input) < 2**15 for call in convolutions(result))


def test_a_convolution_that_16_bits_cannot_count_is_refused(export):
    model, x = nn.Sequential(nn.Conv1d(1, 17, 1), nn.ConvTranspose1d(17, 1, 2, 2)), torch.randn(1, 1, 33_000)
    with pytest.raises(etx.ExportError, match="convolution in 1 is too large for CMSIS-NN") as failure:
        export(model, x, "cortex-m4-int8")
    assert "--keep-float" in failure.value.remedy
    assert export(model, x, "cortex-m4-int8", keep_float=["1"]).manifest["verification"]["sqnr_db"] > 25


def test_negative_padding_is_a_slice(checked, module_of):
    def crop(self, x):
        return [F.pad(layer(x), sides).tanh() for layer in self.layers for sides in [(-1, 2, 1, -2), (0, -2)]]

    result = checked(module_of(crop, layers=Branches([nn.Conv2d(3, 4, 1), nn.Conv2d(3, 1, 1)])), (1, 3, 6, 7))
    found = calls(result, "pad")
    assert found
    assert all(min(*call.pre_pad, *call.post_pad) >= 0 for call in found)


def test_a_softmax_is_along_the_last_axis(checked, module_of):
    model = module_of(lambda self, x: [self.head(x).softmax(1)], head=nn.Conv2d(3, 5, 4))
    (call,) = calls(checked(model, (2, 3, 4, 4)), "softmax")
    assert call.dim % len(call.input) == len(call.input) - 1


def test_only_equal_shapes_of_int8_are_compared_by_cmsis_nn(checked, module_of):
    def compare(self, x):
        many, one = self.many(x).tanh(), self.one(x[:, :1]).tanh()
        whole = torch.minimum((x * 9).int(), (x * x * 9).int()).float()
        return [torch.maximum(many, one).tanh(), torch.minimum(many, one).tanh(), whole]

    model = module_of(compare, many=nn.Linear(2, 7), one=nn.Linear(2, 1))
    assert not calls(checked(model, (5, 8, 2)), "maximum", "minimum")


def test_long_rows_and_five_axes_are_not_transposed_by_cmsis_nn(checked, module_of):
    def move(self, x):
        y = self.layer(x).tanh()
        return [y.t().tanh(), y.view(2, 4, 10, 10, 100).permute(0, 2, 1, 4, 3).tanh()]

    assert not calls(checked(module_of(move, layer=nn.Linear(2, 10_000)), (8, 2)), "transpose")


def test_a_product_that_was_always_zero_does_not_overflow(export, module_of):
    model = module_of(lambda _, x: x[0] * x[1])
    (call,) = calls(export(model, torch.eye(2) * 4000, "cortex-m4-int8", verify=False), "quantized_mul")
    assert 255 * 255 << call.output_shift < 2**31


def test_pools_and_convolutions_take_every_spelling_of_their_window(checked, module_of):
    def pool(self, x):
        y = F.conv2d(x, self.layer.weight, self.layer.bias, [1], [0], [1])
        return [F.max_pool2d(y, 3, padding=1), F.avg_pool2d(y, [2], [2]), F.avg_pool1d(y[:, :, 0], 3, 1, 1)]

    assert (
        len(calls(checked(module_of(pool, layer=nn.Conv2d(3, 5, 1)), (1, 3, 6, 6)), "quantized_avg_pool2d_nhwc")) == 2
    )
