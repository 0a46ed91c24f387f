"""The task ``object-detection``, its annotations, and the operators of torchvision and transformers."""

import json

import pytest
import torch
import torchvision
import transformers as hf
from PIL import Image

import etx
from etx.testing import check_pass
from etx_plugin_hub import load_model
from etx_plugin_hub.model import BUILTIN

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
COCO = {
    "images": [{"id": 7, "file_name": "val\\Café.png"}, {"id": 8, "file_name": "empty.png"}],
    "categories": [{"id": 17, "name": "cat"}],
    "annotations": [{"image_id": 7, "category_id": 17, "bbox": [10, 20, 30, 10]}],
}


@pytest.fixture
def yolos(tmp_path):
    config = hf.YolosConfig(image_size=[32, 32], num_detection_tokens=6, id2label={0: "dog", 1: "cat"}, **SMALL)
    config.initializer_range = 0.3
    model, processor = hf.YolosForObjectDetection(config), hf.YolosImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "yolos")
    return load_model("hf", str(tmp_path / "yolos"), {}, etx.Context()), model.eval(), processor


def test_the_boxes_are_those_of_the_processors_own_last_step(yolos):
    loaded, model, processor = yolos
    pixels = torch.randn(1, 3, 32, 32)
    found = loaded.module(pixels)
    (wanted,) = processor.post_process_object_detection(model(pixels), threshold=0, target_sizes=[(32, 32)])
    order = wanted["scores"].argsort(descending=True)
    torch.testing.assert_close(found, {name: wanted[name][order] for name in found})
    assert (loaded.source["task"], loaded.class_names) == ("object-detection", ["dog", "cat"])
    with pytest.raises(etx.UsageError, match="one image"):
        loaded.module(torch.randn(2, 3, 32, 32))


def labels_of(model, folder, text):
    folder.mkdir()
    for name in ("Café.png", "empty.png"):
        Image.open(BUILTIN / "cat.jpg").resize((64, 128)).save(folder / name)
    (folder / "instances.json").write_bytes(text.encode("utf-8-sig"))
    samples = model.samples(folder, [{"shape": [1, 3, 32, 32]}], etx.Context(), "boxes")
    return sorted((sample.labels[0] for sample in samples), key=lambda label: len(label["labels"]))


def test_annotations_follow_the_image_as_it_is_stretched(yolos, tmp_path):
    empty, cat = labels_of(yolos[0], tmp_path / "val", json.dumps(COCO))
    assert (empty["boxes"], cat["boxes"], cat["labels"]) == ([], [[5, 5, 20, 7.5]], ["cat"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not in COCO's form"),
        (json.dumps({"images": []}), "it has no 'categories'"),
        (json.dumps(COCO | {"images": COCO["images"][:1]}), "empty.png is not among the images"),
        (json.dumps(COCO).replace("30, 10", "-30, 10"), "is not a left, a top, a width and a height"),
    ],
)
def test_bad_annotations_are_named(yolos, tmp_path, text, cause):
    with pytest.raises(etx.UsageError, match=cause):
        labels_of(yolos[0], tmp_path / "val", text)


def test_a_detector_of_torchvision_takes_a_batch_of_one():
    model = load_model("torchvision", "ssdlite320_mobilenet_v3_large", {"pretrained": False}, etx.Context())
    assert model.example_inputs["images"].shape == (1, 3, 320, 320)
    assert list(model.module(**model.example_inputs)) == ["boxes", "scores", "labels"]
    assert model.class_names[17] == "cat"


@pytest.mark.parametrize(("ratio", "aligned"), [(-1, True), (-1, False), (2, True)])
def test_roi_align(module_of, ratio, aligned):
    regions = torch.tensor([[0, 1, 2, 20, 14], [1, -9, -5, 70, 90], [1, 3, 3, 3.2, 9], [0, 8, 8, 8, 8]])
    model = module_of(lambda _, x: torchvision.ops.roi_align(x, regions, (2, 3), 0.5, ratio, aligned))
    assert check_pass("common/missing-kernels", model, (torch.randn(2, 3, 10, 12),)).changed


def test_a_mixture_of_experts(module_of):
    config = hf.MixtralConfig(vocab_size=9, num_key_value_heads=2, num_local_experts=4, **SMALL)
    model = module_of(lambda net, x: net.experts(x), experts=hf.MixtralModel(config).layers[0].mlp)
    result = check_pass("common/missing-kernels", model, (torch.randn(1, 5, 16),), atol=1e-7)
    assert "grouped_mm" not in str(result.program.graph)
