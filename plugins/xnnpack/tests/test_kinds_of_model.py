"""Recurrent layers, detection, control flow, audio and half precision, on the runtime and on other inputs."""

import warnings

import pytest
import torch
import torchvision
from torch import nn
from torch.export import Dim

import etx
from etx_builtins.models import detectors


def export(model, inputs, recipe="fp32", **arguments):
    with warnings.catch_warnings(action="ignore"):
        result = etx.export(model.eval(), inputs, f"xnnpack/{recipe}", **arguments)
    assert result.manifest["verification"]["status"] == "passed"
    return result.manifest, etx.Program(result.buffer, result.manifest)


def on_the_cpu(manifest):
    return {entry["op"].split(".")[1] for entry in manifest["delegation"]["fallback"]}


def assert_same(program, model, *inputs, **tolerances):
    with torch.no_grad():
        torch.testing.assert_close(program(*inputs), model(*inputs), **tolerances or {"atol": 1e-5, "rtol": 1e-4})


LAYERS = {"linear", "addmm", "mm", "convolution"}


def test_an_lstm_of_any_length_and_batch():
    model = nn.LSTM(8, 16)
    axes = {0: Dim("length", max=200), 1: Dim("batch", max=3)}
    _, program = export(model, (torch.randn(10, 2, 8),), dynamic_shapes={"input": axes})
    for length, batch in (1, 1), (200, 3), (37, 2), (5, 1):
        assert_same(program, model, torch.randn(length, batch, 8))


def test_a_longer_lstm_is_the_same_program():
    model = nn.LSTM(16, 32)
    short, long = (export(model, (torch.randn(length, 1, 16),))[0] for length in (10, 100))
    assert short["delegation"] == long["delegation"]
    assert short["delegation"]["partitions"] <= 3
    assert not on_the_cpu(long) & LAYERS


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int8-static"])
def test_all_of_an_lstm_is_quantized(module_of, recipe):
    model = module_of(lambda net, x: net.head(net.lstm(x)[0]), lstm=nn.LSTM(16, 64), head=nn.Linear(64, 4))
    samples = [(torch.randn(20, 1, 16),) for _ in range(6)]
    manifest, program = export(model, samples[0], recipe, calibration=samples)
    assert manifest["quantization"]["weight_share"] == 1
    assert not on_the_cpu(manifest) & LAYERS
    assert manifest["bytes"] < sum(parameter.nbytes for parameter in model.parameters()) / 2
    assert_same(program, model, torch.randn(20, 1, 16), atol=0.02, rtol=0)


def test_training_a_recurrent_layer_takes_a_fixed_length():
    model, x = nn.GRU(4, 8), torch.randn(5, 1, 4)
    training = {"calibration": [(x,)], "options": {"qat": True}, "train": lambda network: network(x)}
    with pytest.raises(etx.UsageError, match="Export with a fixed length"):
        export(model, (x,), "int8-static", dynamic_shapes={"input": {0: Dim("length", max=9)}}, **training)
    assert_same(export(model, (x,), "int8-static", **training)[1], model, x.flip(0), atol=0.05, rtol=0)


def test_a_padded_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()

    def padded(*lengths):
        return {"src": torch.randn(2, 6, 16), "src_key_padding_mask": torch.arange(6) >= torch.tensor(lengths)[:, None]}

    _, program = export(model, padded(6, 4))
    inputs = padded(2, 5)
    torch.testing.assert_close(program(**inputs), model(**inputs).detach(), atol=1e-5, rtol=1e-4)
    assert torch.backends.mha.get_fastpath_enabled()


def boxes(count):
    corners = (torch.rand(count, 2) * 20).round()
    return torch.cat([corners, corners + (torch.rand(count, 2) * 12).round()], 1)


def test_suppression_keeps_the_same_boxes_in_the_same_order(module_of):
    model = module_of(lambda _, boxes, scores: boxes[torchvision.ops.nms(boxes, scores, 0.5)])
    _, program = export(model, (boxes(60), torch.rand(60)))
    # On a grid, overlaps of exactly a half and boxes with no area are common. So are ties among these scores.
    for scores in [*torch.randn(20, 60), *torch.randn(20, 60).round(), torch.full((60,), -torch.inf)]:
        assert_same(program, model, boxes(60), scores, atol=0, rtol=0)


def test_suppression_by_class_of_what_a_mask_has_left(module_of):
    def forward(_, boxes, scores, labels):
        boxes, labels, scores = (item[scores > 0.5] for item in (boxes, labels, scores))
        kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.3)[:10]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}

    model = module_of(forward)
    _, program = export(model, (boxes(60), torch.rand(60), torch.randint(3, (60,))))
    for scale in (0.1, 0.52, 0.6, 1, 100):
        assert_same(program, model, boxes(60), torch.rand(60) * scale, torch.randint(3, (60,)))


def test_boxes_without_a_bound_are_cut_to_the_best_first(module_of):
    def endless(_, boxes, scores):
        rows = torch.repeat_interleave((scores > 0).long())
        return torchvision.ops.nms(boxes[rows], scores[rows], 0.5)

    def cut(_, boxes, scores):
        best = scores.topk(10).indices
        return best[torchvision.ops.nms(boxes[best], scores[best], 0.5)]

    with pytest.raises(etx.ExportError, match=r"(?s)no upper bound.*return torchvision.ops.nms.*scores.topk"):
        export(module_of(endless), (boxes(20), torch.rand(20)))
    assert_same(export(module_of(cut), (boxes(20), torch.rand(20)))[1], module_of(cut), boxes(20), torch.rand(20))


def test_an_operator_of_torchvision_without_a_kernel_is_named_at_the_models_line(module_of):
    model = module_of(lambda _, image, regions: torchvision.ops.roi_pool(image, [regions], 2))
    with pytest.raises(etx.ExportError, match=r"roi_pool.*test_kinds_of_model.py, line [0-9]+: `model = "):
        export(model, (torch.randn(1, 2, 8, 8), boxes(3)))


def test_a_small_ssd_exports_whole(module_of):
    levels = {"first": nn.Conv2d(3, 8, 8, 8), "second": nn.Conv2d(8, 8, 2, 2)}
    backbone = module_of(lambda net, x: {"0": (y := net.first(x)), "1": net.second(y)}, out_channels=[8, 8], **levels)
    anchors = torchvision.models.detection.anchor_utils.DefaultBoxGenerator([[2], [2]])
    model = torchvision.models.detection.ssd.SSD(backbone, anchors, (32, 32), num_classes=3, detections_per_img=20)
    manifest, program = export(model, ([torch.rand(3, 32, 32)],))
    assert "convolution" not in on_the_cpu(manifest)
    images = [torch.rand(3, 32, 32)]
    assert len(model(images)[0]["boxes"]) == 20
    assert_same(program, model, images, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_ssdlite_exports_whole():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
    for layer in model.modules():  # With their own initial values, all scores would be equal.
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    model.head(list(model.backbone(torch.rand(8, 3, 320, 320) * 2 - 1).values()))
    manifest, program = export(model, ([torch.rand(3, 320, 320)],))
    assert "convolution" not in on_the_cpu(manifest)
    image = torch.rand(3, 320, 320)
    found, wanted = program([image])[0], model([image])[0]
    for name in ("boxes", "scores", "labels"):
        torch.testing.assert_close(found[name][:20], wanted[name][:20], atol=0.05, rtol=1e-3)


@pytest.mark.parametrize("recipe", ["int8-static", "fp32"])
def test_layers_in_branches_are_delegated_and_quantized(module_of, recipe):
    def forward(net, x):
        return torch.cond(x.sum() > 0, lambda x: net.linear(x), lambda x: net.convolution(x).relu(), (x,))

    model = module_of(forward, linear=nn.Linear(8, 8), convolution=nn.Conv2d(4, 4, 3, padding=1))
    samples = [(torch.randn(1, 4, 8, 8) + shift,) for shift in (0.5, -0.5) * 4]
    manifest, program = export(model, samples[0], recipe, calibration=samples)
    assert manifest["quantization"]["weight_share"] == (recipe != "fp32")
    assert not on_the_cpu(manifest) & LAYERS
    assert "untaken-branch" not in manifest["warning_codes"]
    for shift in (0.4, -0.4):
        assert_same(program, model, torch.randn(1, 4, 8, 8).clamp(-2, 2) + shift, atol=0.15, rtol=0)


def test_a_while_loop_with_a_bound(module_of):
    def forward(net, x):
        def goes_on(step, x):
            return (step < 12) & (x.abs().max() > 1)

        return torch.while_loop(goes_on, lambda step, x: (step + 1, net.linear(x)), (torch.tensor(0), x))

    model = module_of(forward, linear=nn.Linear(8, 8, bias=False))
    manifest, program = export(model, (torch.randn(2, 8) * 9,))
    assert not on_the_cpu(manifest) & LAYERS
    inputs = [torch.randn(2, 8) * scale for scale in (0.1, 9, 1e8)]
    assert [int(program(x)[0]) for x in inputs][::2] == [0, 12]
    for x in inputs:
        assert_same(program, model, x, atol=1e-3, rtol=1e-3)


def test_complex_values(module_of):
    model = module_of(lambda _, a, b: torch.fft.irfft2(torch.complex(a, b)))
    _, program = export(model, (torch.randn(2, 8, 50), torch.randn(2, 8, 50)))
    assert_same(program, model, torch.randn(2, 8, 50), torch.randn(2, 8, 50))


def test_a_spectrogram_and_its_inverse_with_a_named_length(module_of):
    def forward(net, x):
        spectrum = torch.stft(x, 400, 160, window=net.window, return_complex=True)
        return spectrum, torch.istft(spectrum * 2, 400, 160, window=net.window, length=x.shape[1])

    model = module_of(forward, window=torch.hann_window(400))
    manifest, program = export(model, (torch.randn(1, 4000),), dynamic_shapes={"x": {1: Dim("n", min=400, max=16000)}})
    assert manifest["methods"]["forward"]["inputs"][0]["shape"][1]["name"] == "n"
    for length in (400, 7777, 16000):
        assert_same(program, model, torch.randn(1, length), atol=1e-3, rtol=1e-3)


def test_a_mel_front_end_stays_in_float_up_to_its_logarithm(module_of):
    def forward(net, x):
        power = torch.stft(x, 128, 64, window=net.window, return_complex=True).abs() ** 2
        return net.head((power.transpose(1, 2) @ net.bank).clamp(min=1e-10).log())

    model = module_of(forward, window=torch.hann_window(128), bank=torch.rand(65, 16) ** 20, head=nn.Linear(16, 4))
    samples = [(torch.randn(1, 1024) * 10.0**-level,) for level in range(4)]
    assert export(model, samples[0], "int8-static", calibration=samples)[0]["verification"]["sqnr_db"] > 30


@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [
        (torch.float16, "fp32"),
        *((torch.bfloat16, name) for name in ("fp16", "int8-dynamic", "int8-static", "int4-grouped")),
    ],
)
def test_a_half_precision_model_keeps_its_types(dtype, recipe):
    model = nn.Sequential(nn.Linear(64, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 8)).to(dtype)
    manifest, program = export(model, (torch.randn(4, 64).to(dtype),), recipe, calibration="example")
    assert manifest["verification"]["sqnr_db"] > (15 if "int4" in recipe else 30)
    assert_same(
        program, model, torch.randn(4, 64).clamp(-2, 2).to(dtype), atol=0.2 if "int4" in recipe else 0.06, rtol=0
    )
    assert model[0].weight.dtype == dtype


def test_a_model_under_autocast_is_a_half_precision_one(module_of):
    def forward(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = net.norm(net.first(x))
            with torch.autocast("cpu", enabled=False):
                return net.last(hidden.float()), hidden

    model = module_of(forward, first=nn.Linear(32, 512), norm=nn.LayerNorm(512), last=nn.Linear(512, 8))
    manifest, program = export(model, (torch.randn(2, 32),))
    assert not on_the_cpu(manifest) & LAYERS
    assert_same(program, model, torch.randn(2, 32), atol=0.05, rtol=0.02)


def test_instance_norm_stays_in_the_delegate():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.Conv2d(8, 3, 3))
    manifest, _ = export(model, (torch.randn(1, 3, 12, 12),))
    assert (manifest["delegation"]["partitions"], on_the_cpu(manifest)) == (1, set())


def test_an_assertion_that_is_deeper_than_the_output(module_of):
    def forward(net, x, sizes):
        torch._check(((sizes.cumsum(0) * 2 + 1).flip(0) // 2).sum().item() > 0)
        return net.linear(x)

    export(module_of(forward, linear=nn.Linear(4, 4)), (torch.randn(2, 4), torch.tensor([2, 3])))


def test_many_axes_and_padding_that_cuts(module_of):
    def forward(_, x):
        windows = x.reshape(2, 2, 2, 2, 2, 2, 3).permute(0, 2, 4, 1, 3, 5, 6).reshape(8, 24) + 1
        return torch.empty_like(windows.t()).copy_(windows.t()), nn.functional.pad(windows, (-1, 2, 3, -2))

    export(module_of(forward), (torch.randn(192),))


def test_boxes_are_decoded_for_tracing_as_torchvision_decodes_them():
    coder = torchvision.models.detection.rpn.det_utils.BoxCoder((10.0, 10.0, 5.0, 5.0))
    codes, anchors = torch.randn(5, 12), [boxes(2), boxes(3)]
    wanted = coder.decode(codes, anchors)
    with detectors.for_any_count():
        assert torch.equal(coder.decode(codes, anchors), wanted)
        assert coder.decode(codes[:0], [boxes(0)]).shape == (0, 3, 4)


def test_faster_rcnn_with_proposals_and_without(module_of):
    detection = torchvision.models.detection
    levels = {"first": nn.Conv2d(3, 8, 8, 8, bias=False), "second": nn.Conv2d(8, 8, 2, 2, bias=False)}
    model = detection.FasterRCNN(
        module_of(lambda net, x: {"0": (y := net.first(x)), "1": net.second(y)}, out_channels=8, **levels),
        min_size=64,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16,), (32,)), ((1.0,), (1.0,))),
        rpn_score_thresh=0.52,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=48),
        box_head=detection.faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    )
    for layer in (model.rpn.head.conv[0][0], model.rpn.head.cls_logits):
        nn.init.kaiming_normal_(layer.weight)
    _, program = export(model, ([torch.rand(3, 64, 64)],))
    assert_same_with_and_without_boxes(program, model, (3, 64, 64), (0.01, 0.03, 1))


def assert_same_with_and_without_boxes(program, model, shape, strengths):
    grey = torch.tensor(model.transform.image_mean)[:, None, None].expand(shape)
    counts = set()
    for strength in strengths:
        images = [grey + (torch.rand(shape) - 0.5) * strength]
        assert_same(program, model, images, atol=1e-3, rtol=1e-4)
        counts.add(len(program(images)[0]["boxes"]))
    assert min(counts) == 0 < max(counts)


def tiny_rcnn(module_of, kind):
    detection, pool = torchvision.models.detection, torchvision.ops.MultiScaleRoIAlign(["0"], 4, 2)
    head = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
    if kind == "mask":
        own = {
            "mask_roi_pool": pool,
            "mask_head": head,
            "mask_predictor": detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        }
    else:
        predictor = detection.keypoint_rcnn.KeypointRCNNPredictor(8, 3)
        own = {"keypoint_roi_pool": pool, "keypoint_head": head, "keypoint_predictor": predictor}
    model = (detection.MaskRCNN if kind == "mask" else detection.KeypointRCNN)(
        module_of(lambda net, x: net.first(x), out_channels=8, first=nn.Conv2d(3, 8, 8, 8, bias=False)),
        min_size=64,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_score_thresh=0.52,
        rpn_post_nms_top_n_test=10,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        **own,
    )
    for layer in (model.rpn.head.conv[0][0], model.rpn.head.cls_logits):
        nn.init.kaiming_normal_(layer.weight)
    return model


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_masks_and_keypoints_of_any_number_of_boxes(module_of, kind):
    manifest, program = export(model := tiny_rcnn(module_of, kind), ([torch.rand(3, 48, 72)],))
    assert not on_the_cpu(manifest) & LAYERS
    assert_same_with_and_without_boxes(program, model, (3, 48, 72), (0.001, 0.1, 1))
