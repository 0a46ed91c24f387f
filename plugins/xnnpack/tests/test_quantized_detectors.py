"""What detectors have and classifiers lack, in int8: frozen norms, shared heads, rankings and boxes."""

import pytest
import torch
import torchvision
from torch import nn

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


def export(model, inputs, recipe, **arguments):
    result = etx.export(model.eval(), inputs, f"xnnpack/{recipe}", **arguments)
    return result.manifest, etx.Program(result.buffer, result.manifest)


def test_a_quantized_detector_is_compared_by_overlap(module_of):
    def forward(net, x):
        scores, best = net.head(x)[..., 0].sigmoid().topk(12)
        corners = torch.stack([best, best * 0], -1) * 50.0
        return {"boxes": torch.cat([corners, corners + 40], -1), "scores": scores}

    model, samples = module_of(forward, head=nn.Linear(8, 1)), [(torch.randn(2, 200, 8) * n,) for n in (1, 5, 30)]
    checked = export(model, samples[0], "int8-dynamic", evaluation=samples)[0]["verification"]
    assert checked["top1_agreement"] > 0.9
    assert checked["outputs"][0]["sqnr_db"] == 200


def test_a_frozen_norm_is_folded_before_quantization(module_of):
    norm = torchvision.ops.FrozenBatchNorm2d(8)
    norm.running_var.copy_(torch.logspace(-2, 2, 8))
    norm.running_mean.normal_()
    frozen = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU())
    usual = nn.Sequential(frozen[0], nn.BatchNorm2d(8), nn.ReLU())
    usual[1].load_state_dict(norm.state_dict())
    samples = [(x,) for x in torch.randn(3, 1, 3, 8, 8)]
    first, second = (export(model, samples[0], "int8-static", calibration=samples)[0] for model in (frozen, usual))
    assert first["delegation"]["delegated_ops"] == second["delegation"]["delegated_ops"]
    assert first["verification"]["sqnr_db"] == pytest.approx(second["verification"]["sqnr_db"], abs=1)


def test_chosen_boxes_are_not_rounded_to_256_places(module_of):
    def forward(net, x):
        centers = net.head(x).sigmoid()[x[:, 0].topk(600).indices]
        return (centers + 0.01) * 800

    model, samples = module_of(forward, head=nn.Linear(16, 4)), [(torch.randn(1000, 16),)]
    _, program = export(model, samples[0], "int8-static", calibration=samples)
    assert len(program(*samples[0]).unique()) > 2000


def test_a_head_that_levels_share_is_quantized_for_each(module_of):
    model = module_of(lambda net, *levels: [net.head(x).relu() for x in levels], head=nn.Conv2d(32, 32, 3))
    samples = [(torch.randn(1, 32, 6, 6), torch.randn(1, 32, 4, 4) * 20) for _ in range(2)]
    manifest, _ = export(model, samples[0], "int8-static", calibration=samples)
    assert manifest["quantization"]["weight_share"] == 1
    assert manifest["bytes"] < 2 * model.head.weight.numel()
    assert all(30 < output["sqnr_db"] < 60 for output in manifest["verification"]["outputs"])


def test_integers_that_a_float_convolution_and_the_cpu_both_read(module_of):
    model = module_of(lambda net, x: (net.conv(y := x + x), y.flip(1)), conv=nn.Conv2d(4, 4, 1))
    manifest, _ = export(model, (torch.randn(1, 4, 4, 4),), "int8-static", keep_float=["conv"], calibration="example")
    assert manifest["verification"]["sqnr_db"] > 30


def test_joined_indices_are_not_quantized(module_of):
    model = module_of(
        lambda net, x: net.layer(x)[torch.cat([x[:, 0].topk(2)[1], x[:, 1].topk(3)[1]])], layer=nn.Linear(8, 8)
    )
    manifest, _ = export(model, (torch.randn(9, 8),), "int8-static")
    assert manifest["verification"]["sqnr_db"] > 30


def test_rows_that_a_mask_selects_are_not_fitted(module_of):
    model = module_of(lambda net, x: net.b(x[net.a(x)[:, 0] > 0]).sum(0), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    samples = [(torch.randn(300, 8),) for _ in range(6)]
    manifest, _ = export(model, samples[0], "int8-static", calibration=samples)
    assert "a size depends on values" in manifest["pass_notes"]["common/gptq"][0]
