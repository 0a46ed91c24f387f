"""The core's patches of torchvision, which its own tests run without, change nothing for other threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import batched_nms, nms, poolers

import etx
from etx_builtins.models import _compat as models

BOXES = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]])
SCORES, CLASSES = torch.tensor([0.5, 0.9, 0.1]), torch.tensor([0, 1, 0])


def detect():
    coder, pool = BoxCoder((1.0, 1.0, 1.0, 1.0)), poolers.MultiScaleRoIAlign(["a", "b"], 2, 1)
    features = {name: torch.arange(size * size * 1.0).view(1, 1, size, size) for name, size in (("a", 8), ("b", 4))}
    return [
        result.tolist()
        for result in (
            nms(BOXES, SCORES, 0.5),
            torchvision.ops.batched_nms(BOXES, SCORES, CLASSES, iou_threshold=0.5),
            coder.decode(BOXES / 9, [BOXES]),
            pool(features, [BOXES], [(16, 16)]),
        )
    ] + [coder.decode(BOXES[:0], [BOXES[:0]]).shape]  # The patched decoding gives this another rank.


def patched():
    return nms.__code__, batched_nms.__code__, BoxCoder.decode, vars(poolers).get("len")


def test_the_box_coder_is_that_of_the_detectors():
    assert models.box_coder() is torchvision.models.detection.rpn.det_utils.BoxCoder


def test_suppression_is_replaced_under_any_name_in_this_thread_only():
    replace = models.replacing_suppression
    with ThreadPoolExecutor(1) as other, replace(torchvision.ops.boxes, lambda *_: "outer", lambda *_: "batched"):
        with replace(torchvision.ops.boxes, lambda *_: "inner", print):
            assert nms(BOXES, SCORES, 0.5) == "inner"
            assert other.submit(nms, BOXES, SCORES, 0.5).result().tolist() == [1, 2]
        assert (nms(BOXES, SCORES, 0.5), batched_nms(BOXES, SCORES, CLASSES, 0.5)) == ("outer", "batched")


@pytest.mark.parametrize("fails", [False, True])
def test_another_thread_detects_while_a_detector_is_exported(module_of, fails):
    def hold(stage):
        seen[stage] = other.submit(detect).result()

    def forward(self, boxes, scores):
        if torch.compiler.is_exporting():
            hold("tracing")
            assert not fails
        return self.linear(boxes)[nms(boxes, scores, 0.5)]

    def holding(stage):
        return lambda original, *args: (hold(stage), original(*args))[1]

    model, inputs, seen = module_of(forward, linear=torch.nn.Linear(4, 4)), (BOXES, SCORES), {}
    recipe, before, expected = etx.get_recipe("xnnpack/int8-static"), patched(), detect()
    with (
        ThreadPoolExecutor(1) as other,
        etx.patch(type(recipe.quantization_recipe.quantizers[0]), "annotate", holding("quantization")),
        etx.patch(type(recipe.lowering_recipe.partitioners[0]), "partition", holding("lowering")),
        pytest.raises(etx.ExportError) if fails else contextlib.nullcontext(),
    ):
        etx.export(model, inputs, recipe, calibration=[inputs], verify=False)
    assert seen == dict.fromkeys(["tracing"] if fails else ["tracing", "quantization", "lowering"], expected)
    assert all(now is then for now, then in zip(patched(), before, strict=True))
