"""Pretrained models by name, on real photographs and varied sentences."""

from pathlib import Path

import pytest

REVIEWS = Path(__file__).parent / "data" / "reviews.txt"
RESNET, MINILM = "timm:resnet18.a1_in1k", "hf:sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture
def export(cli):
    return lambda model, recipe, *flags: cli("export", model, "-r", recipe, "-o", "a.pte", "--json", *flags).json


@pytest.fixture
def photos(tmp_path):
    """Two folders of the photographs that scikit-image and scikit-learn ship. No photograph is in both."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    folders = {"seen": [data.astronaut(), data.coffee(), data.rocket(), china], "held out": [data.chelsea(), flower]}
    for folder, images in folders.items():
        (tmp_path / folder).mkdir()
        for index, pixels in enumerate(images):
            height, width = pixels.shape[:2]
            parts = [pixels, pixels[: height * 2 // 3, : width * 2 // 3], pixels[height // 3 :, width // 3 :]]
            for number, part in enumerate(parts if folder == "seen" else parts[:1]):
                Image.fromarray(part).save(tmp_path / folder / f"{index}-{number}.png")
    return "--calibrate", tmp_path / "seen", "--eval", tmp_path / "held out"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "sqnr"), [("xnnpack/int8-static", 30), ("arm/ethos-u85-int8", 25), ("samsung/preview-a8w8", 20)]
)
def test_resnet18(export, photos, recipe, sqnr):
    manifest = export(RESNET, recipe, *photos)
    print(manifest["verification"])
    assert manifest["verification"]["sqnr_db"] >= sqnr
    assert len(manifest["source"]["revision"]) == 40
    assert len(manifest["source"]["labels"]) == 1000


def test_minilm(export):
    manifest = export(MINILM, "xnnpack/int8-dynamic", "--eval", REVIEWS, "--max-samples", "20")
    assert manifest["bytes"] <= 25e6
    assert manifest["verification"]["sqnr_db"] >= 22
    assert [item["name"] for item in manifest["verification"]["outputs"]] == ["last_hidden_state", "sentence_embedding"]
    assert manifest["source"]["preprocessing"]["max_length"] == 128


@pytest.mark.slow
def test_minilm_in_int4_is_fitted_to_the_built_in_text(export):
    assert export(MINILM, "xnnpack/int4-grouped", "--eval", REVIEWS)["verification"]["sqnr_db"] >= 15


@pytest.mark.slow
def test_distilgpt2_in_int8_agrees_with_float(export):
    """Near ties flip with any change of rounding, so they do not count. Every other token must agree."""
    checked = export("hf:distilbert/distilgpt2", "xnnpack/int8-dynamic")["verification"]
    assert checked["clear_agreement"] == 1
    assert checked["sqnr_db"] >= 41


def test_minilm_takes_at_most_256_tokens():
    import etx
    from etx_plugin_hub import load_model

    model = load_model("hf", MINILM.removeprefix("hf:"), {}, etx.Context())
    inputs = [{"shape": [1, {"min": 1, "max": 512, "step": 1}]}]
    assert model.source_for(inputs)["preprocessing"]["max_length"] == 256


@pytest.mark.slow
def test_a_reranker(export, tmp_path):
    (tmp_path / "pairs.csv").write_text("query,passage\nWhat do bees collect?,Bees collect nectar and pollen.\n")
    manifest = export("hf:cross-encoder/ms-marco-MiniLM-L6-v2", "xnnpack/fp32", "--eval", "pairs.csv")
    assert manifest["verification"]["status"] == "passed"
    assert "Pairs of texts were read from the columns query and passage." in manifest["notes"]


@pytest.mark.slow
def test_distilbert_in_int8_dynamic_is_small(export):
    assert export(DISTILBERT, "xnnpack/int8-dynamic")["bytes"] <= 0.3 * export(DISTILBERT, "xnnpack/fp32")["bytes"]


@pytest.mark.slow
def test_distilbert_in_int8_static_agrees_with_float(export):
    from etx_plugin_hub.model import BUILTIN

    manifest = export(DISTILBERT, "xnnpack/int8-static", "--calibrate", BUILTIN / "sentences.txt", "--eval", REVIEWS)
    print(manifest["verification"])
    assert manifest["verification"]["samples"] == 100
    assert manifest["verification"]["top1_agreement"] >= 0.95
