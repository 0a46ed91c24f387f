import math

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import etx
from etx.testing import Tester


def qkv(heads=4, key_heads=4, rows=5, columns=7, batch=(2,)):
    return (
        torch.randn(*batch, heads, rows, 8),
        torch.randn(*batch, key_heads, columns, 8),
        torch.randn(*batch, key_heads, columns, 6),
    )


def boolean(*shape):
    mask = torch.rand(shape) > 0.4
    mask.view(-1, shape[-1])[0] = False  # A fully masked row.
    return mask


def additive(*shape, low=-math.inf):
    return torch.randn(shape).masked_fill(~boolean(*shape), low)


CASES = {
    "plain": lambda: (qkv(), {}),
    "scale": lambda: (qkv(), {"scale": 0.7}),
    "causal": lambda: (qkv(), {"is_causal": True}),
    "no batch": lambda: (qkv(batch=()), {}),
    "boolean": lambda: ((*qkv(), boolean(5, 7)), {}),
    "padding": lambda: ((*qkv(), boolean(2, 1, 1, 7)), {}),
    "additive": lambda: ((*qkv(), additive(2, 4, 5, 7)), {}),
    "lowest float": lambda: ((*qkv(), additive(2, 1, 5, 7, low=torch.finfo(torch.float32).min)), {}),
    "grouped": lambda: ((*qkv(key_heads=2), boolean(2, 1, 5, 7)), {"enable_gqa": True}),
    "grouped, causal": lambda: (qkv(key_heads=1), {"enable_gqa": True, "is_causal": True}),
}


def lowered(model, inputs, **arguments):
    return Tester(model, inputs, "xnnpack/fp32", **arguments).export().to_edge_transform_and_lower().to_executorch()


def fallback(result):
    return {entry["op"].split(".")[1]: entry["count"] for entry in result.manifest["delegation"]["fallback"]}


@pytest.mark.parametrize("case", CASES)
def test_attention_equals_eager_and_leaves_no_guard(module_of, case):
    inputs, flags = CASES[case]()
    model = module_of(lambda _, q, k, v, mask=None: sdpa(q, k, v, mask, **flags))
    tester = lowered(model, inputs).check_not(["aten_any", "aten_logical_not", "aten_bmm", "aten__softmax"])
    tester.run_method_and_compare_outputs(atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("flags", [{}, {"is_causal": True}], ids=["padding", "causal"])
def test_a_dynamic_length(module_of, flags):
    def forward(_, x, mask):
        return sdpa(x, x[:, :2], x[:, 2:], None if flags else mask[:, None, None], enable_gqa=True, **flags)

    model, length = module_of(forward), Dim("length", max=32)
    inputs = (torch.randn(2, 4, 5, 8), boolean(2, 5))
    tester = lowered(model, inputs, dynamic_shapes=({2: length}, {1: length})).check_not("aten_any")
    tester.run_method_and_compare_outputs(atol=1e-5, rtol=1e-5)
    tester.run_method_and_compare_outputs(inputs=(torch.randn(2, 4, 19, 8), boolean(2, 19)), atol=1e-5, rtol=1e-5)


def layers(module_of, count):
    def forward(self, x, mask):
        for layer in self.layers:
            x = sdpa(layer(x), x, x, mask[:, None, None].expand(-1, 1, 6, 6))
        return x

    return module_of(forward, layers=torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(count)))


INPUTS = (torch.randn(2, 2, 6, 16), torch.arange(6) < torch.tensor([[4], [6]]))


def test_the_mask_is_built_once_for_all_layers(module_of):
    one, three = (fallback(etx.export(layers(module_of, count), INPUTS, "xnnpack/fp32")) for count in (1, 3))
    assert one == three


def test_the_pass_can_be_skipped(module_of):
    result = etx.export(layers(module_of, 1), INPUTS, "xnnpack/fp32", skip_passes=["xnnpack/attention"])
    assert "xnnpack/attention" not in result.manifest["passes"]
    assert "any" in fallback(result)


@pytest.mark.parametrize("recipe", ["xnnpack/int8-static", "xnnpack/int8-dynamic"])
def test_masks_survive_quantization(module_of, recipe):
    result = etx.export(layers(module_of, 2), INPUTS, recipe, calibration=[INPUTS])
    assert result.manifest["verification"]["sqnr_db"] > 30


def test_torchs_own_encoder_layer():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    inputs = {"src": torch.randn(2, 6, 16), "src_key_padding_mask": ~INPUTS[1]}
    assert "any" not in fallback(etx.export(layer, inputs, "xnnpack/fp32"))
