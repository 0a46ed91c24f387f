"""These tests fail when torchao moves a private name that a ``_compat`` uses, or changes its meaning."""

import torch
import torchao.quantization.quant_primitives  # noqa: F401
from torch._subclasses import FakeTensorMode
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer, QuantizationAnnotation

from etx._compat import torch_compat, torchao_compat
from etx_builtins.workarounds._compat import torch_patches as workarounds


def test_an_annotation_says_whether_a_quantizer_has_claimed_its_node():
    annotations = QuantizationAnnotation(_annotated=True), QuantizationAnnotation(), None
    assert list(map(torchao_compat.is_annotated, annotations)) == [True, False, False]


def test_conversion_skips_the_folding_of_trained_norms(monkeypatch):
    def convert():
        module = torch.export.export(torch.nn.ReLU(), (torch.ones(1),)).module()
        quantize_pt2e.convert_pt2e(quantize_pt2e.prepare_pt2e(module, ComposableQuantizer([])))

    folded = []
    monkeypatch.setattr(quantize_pt2e, "_fold_conv_bn_qat", lambda module: folded.append(1) or module)
    with torchao_compat.without_folding_trained_norms():
        convert()
    assert not folded
    convert()
    assert folded


def test_remembered_shapes_are_those_of_the_operators():
    def shapes(x):
        scale, zero = torch.ops.torchao.choose_qparams_affine(x, "ASYMMETRIC", [1, 4], torch.int8)
        codes = torch.ops.torchao.quantize_affine(x, [1, 4], scale, zero, torch.int8)
        back = torch.ops.torchao.dequantize_affine(codes, [1, 4], scale, zero, torch.int8)
        return list(map(torch_compat.sizes_of, (scale, zero, codes, back)))

    real, calls = [torch.randn(3, 8), torch.randn(3, 8), torch.randn(2, 4)], []

    def count(operator, args, kwargs):
        calls[-1] += 1
        return operator(*args, **kwargs)

    with workarounds.remembering_affine_shapes(), FakeTensorMode() as mode:
        found = []
        for fake in map(mode.from_tensor, real):
            calls.append(0)
            with torch_compat.intercepting_operators(count):
                found.append(shapes(fake))
    assert found == list(map(shapes, real))
    assert 2 * calls[1] < calls[0]
