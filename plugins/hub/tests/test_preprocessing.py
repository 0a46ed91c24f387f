"""A model's inputs are made as its own library makes them, and the manifest says how."""

import json
import shutil
import string

import pytest
import timm
import torch
import torchvision
import transformers as hf
from huggingface_hub import constants
from PIL import Image

import etx
from etx_plugin_hub import load_model
from etx_plugin_hub.model import BUILTIN

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
PHOTO = BUILTIN / "cat.jpg"


def save(folder, model, files=(), **tokenizer):
    model.save_pretrained(folder)
    hf.BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)}, **tokenizer).save_pretrained(folder)
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def sentence_files(pooling, transformer=None, model=None, steps=("Transformer", "Pooling")):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    return {
        "modules.json": [
            {"name": step, "type": f"sentence_transformers.models.{step}", "path": paths.get(step, step)}
            for step in steps
        ],
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": transformer or {},
        "config_sentence_transformers.json": model or {},
    }


def bert(kind=hf.BertModel, **config):
    return kind(hf.BertConfig(vocab_size=40, **SMALL, **config)).eval()


def qwen():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(vocab_size=40, num_key_value_heads=1, head_dim=8, **SMALL)).eval()


def load(folder, context=None, **options):
    return load_model("hf", str(folder), options, context or etx.Context())


def inputs(*shape):
    return [{"shape": [1, *shape]}]


def first_sample(model, path, *shape):
    return next(model.samples(path, inputs(*shape), etx.Context()))


def encoded(model, tmp_path, line, length):
    (tmp_path / "a.txt").write_text(line)
    return first_sample(model, tmp_path / "a.txt", length)


def spelled(sample):
    return " ".join(TOKENS[index] for index in sample["input_ids"][sample["attention_mask"] == 1])


@pytest.fixture
def export(install, cli):
    install("cpu", "@hook\ndef get_supported_recipes(): return [etx.RecipeSpec('fp32', '')]\n"
            "@hook\ndef create_recipe(): return etx.ExportRecipe()")  # fmt: skip
    return lambda folder, *flags: cli("export", f"hf:{folder}", "-r", "cpu/fp32", "-o", "a.pte", *flags)


def test_a_reranker_reads_pairs_and_the_summary_says_so(export, tmp_path):
    folder = save(tmp_path / "model", bert(hf.BertForSequenceClassification, num_labels=1))
    (tmp_path / "a.csv").write_text("passage,query\nc d,a b\n")
    model = load(folder)
    sample = first_sample(model, tmp_path / "a.csv", 8)
    assert spelled(sample) == "[CLS] a b [SEP] c d [SEP]"
    assert sample["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 0]]
    assert model.example_inputs["token_type_ids"].any()
    assert "from the columns query and passage." in " ".join(export(folder, "--eval", "a.csv").out.split())


@pytest.mark.parametrize(
    ("length", "expected"),
    [(8, 8), (32, 12), ({"min": 1, "max": 10, "step": 1}, 10), ({"min": 1, "max": 64, "step": 1}, 12)],
)
def test_max_length_is_the_saved_one_or_the_programs(tmp_path, length, expected):
    model = load(save(tmp_path / "model", bert(), sentence_files({}, {"max_seq_length": 12}), model_max_length=512))
    assert model.source_for(inputs(length))["preprocessing"]["max_length"] == expected
    assert encoded(model, tmp_path, "a " * 99, length)["attention_mask"].sum() == expected


def test_the_manifest_has_the_programs_own_bound(export, tmp_path):
    folder = save(tmp_path / "model", bert(), sentence_files({}, {"max_seq_length": 12}))
    manifest = export(folder, "--input", "input_ids=1x8", "--no-verify", "--json").json
    assert manifest["source"]["preprocessing"]["max_length"] == 8


PROMPTS = {"prompts": {"query": "q r ", "document": "d "}, "default_prompt_name": "query"}


def test_prompts_and_lower_case(tmp_path):
    files = sentence_files({}, {"do_lower_case": True}, PROMPTS)
    folder = save(tmp_path / "model", bert(), files, do_lower_case=False)
    model = load(folder)
    assert spelled(encoded(model, tmp_path, "A b", 8)) == "[CLS] q r a b [SEP]"
    described = model.source["preprocessing"]
    assert (described["prompt"], described["prompts"], described["lower_case"]) == ("q r ", PROMPTS["prompts"], True)
    assert spelled(encoded(load(folder, prompt_name="document"), tmp_path, "a", 8)) == "[CLS] d a [SEP]"
    with pytest.raises(etx.UsageError, match="query, document"):
        load(folder, prompt_name="passage")


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, lambda tokens: tokens[-1]),
        ({"pooling_mode": "weightedmean"}, lambda tokens: torch.arange(1.0, 7) @ tokens / 21),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda tokens: tokens.sum(0) / 6**0.5),
        ({"pooling_mode": ["max", "cls"]}, lambda tokens: torch.cat([tokens.amax(0), tokens[0]])),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda tokens: tokens[3:].mean(0)),
    ],
)
def test_a_language_model_with_pooling_gives_its_embedding(tmp_path, pooling, expected):
    original = qwen()
    model = load(save(tmp_path / "model", original, sentence_files(pooling, model=PROMPTS)))
    sample = encoded(model, tmp_path, "a b", 9)
    tokens = original.model(sample["input_ids"][:, :6]).last_hidden_state[0]
    torch.testing.assert_close(model.module(**sample)["sentence_embedding"][0], expected(tokens))


def test_it_is_exported_as_an_embedding_model_unless_the_task_is_given(export, tmp_path):
    steps = ("Transformer", "Pooling", "Normalize")
    folder = save(tmp_path / "model", qwen(), sentence_files({"pooling_mode_lasttoken": True}, steps=steps))
    manifest = export(folder, "--dynamic", "input_ids:1=1..32", "--json").json
    assert (manifest["source"]["task"], manifest["verification"]["status"]) == ("embedding", "passed")
    assert manifest["methods"]["forward"]["outputs"][-1]["name"] == "sentence_embedding"
    assert load(folder, task="causal-lm").source["task"] == "causal-lm"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (sentence_files({}, steps=("Transformer", "Pooling", "Dense")), "not supported: Dense"),
        (sentence_files({"pooling_mode_median": True}), "not supported: pooling_mode_median"),
        (sentence_files(None), "no pooling settings"),
        (sentence_files({}, {"max_seq_length": "long"}), "wrong at max_seq_length"),
    ],
)
def test_saved_settings_that_cannot_be_followed(tmp_path, files, words):
    with pytest.raises(etx.UsageError, match=words):
        load(save(tmp_path / "model", qwen(), files))


@pytest.mark.parametrize("name", ["config.json", "modules.json", "tokenizer_config.json", "tokenizer.json"])
def test_deeply_nested_settings(tmp_path, name):
    folder = save(tmp_path / "model", bert())
    (folder / name).write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(etx.UsageError, match="more than 100 levels") as caught:
        load(folder)
    assert caught.value.code == "over-limit"


def test_huge_settings(export, tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(1 << 30)
    export(tmp_path).assert_error(2, "more than 50,000,000 bytes")


@pytest.mark.parametrize(
    ("make", "files", "task", "unknown"),
    [
        (bert, {}, "embedding", ["modules.json"]),
        (qwen, {}, "causal-lm", ["modules.json"]),
        (qwen, sentence_files({"pooling_mode": "lasttoken"}), "embedding", []),
    ],
)
def test_a_cached_model_loads_offline(tmp_path, monkeypatch, make, files, task, unknown):
    cached, commit, context = tmp_path / "models--someone--model", "a" * 40, etx.Context()
    shutil.copytree(save(tmp_path / "model", make(), files), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = load("someone/model", context).source
    assert (source["task"], source["revision"]) == (task, commit)
    assert [note.split()[0] for note in context.notes if "not in the cache" in note] == unknown
    if files:
        (cached / "snapshots" / commit / "config_sentence_transformers.json").unlink()
        with pytest.raises(etx.UsageError, match="so the prompts of hf:someone/model cannot be told") as caught:
            load("someone/model")
        assert load(caught.value.remedy.partition("hf:")[2]).source["task"] == task


def image_model(folder, processor):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    for part in (hf.ResNetForImageClassification(config), processor):
        part.save_pretrained(folder)
    return load(folder)


@pytest.mark.parametrize(
    ("kind", "own", "settings"),
    [
        (
            "MobileViT",
            {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
            {"size": {"shortest_edge": 36}, "crop_size": {"height": 24, "width": 32}},
        ),
        ("EfficientNet", {"rescale_offset": True, "crop_size": None}, {"size": {"height": 24, "width": 32}}),
        ("ViT", {"do_rescale": False, "do_normalize": False}, {"size": {"height": 24, "width": 32}}),
    ],
)
def test_another_image_size_keeps_the_processors_steps(tmp_path, kind, own, settings):
    processor = getattr(hf, f"{kind}ImageProcessor")(**own)
    model = image_model(tmp_path, processor)
    expected = processor(Image.open(PHOTO), return_tensors="pt", **settings)["pixel_values"]
    torch.testing.assert_close(first_sample(model, PHOTO, 3, 24, 32)["pixel_values"], expected)
    assert model.source_for(inputs(3, 24, 32))["preprocessing"].items() >= settings.items()


@pytest.mark.parametrize(
    ("processor", "step"),
    [
        (lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 64}, do_normalize=False), "crop_after"),
        (lambda: hf.MobileViTImageProcessor(do_resize=False, do_center_crop=False), "fit_before"),
    ],
)
def test_a_processor_with_no_setting_for_the_size(tmp_path, processor, step):
    Image.new("RGB", (90, 50), "red").save(tmp_path / "red.png")
    model = image_model(tmp_path / "model", processor())
    expected = processor()(Image.new("RGB", (64, 64), "red"), return_tensors="pt")["pixel_values"][..., :24, :32]
    torch.testing.assert_close(first_sample(model, tmp_path / "red.png", 3, 24, 32)["pixel_values"], expected)
    assert model.source_for(inputs(3, 24, 32))["preprocessing"][step] == [24, 32]


def test_timm_and_torchvision_keep_their_crop_at_another_size():
    model = load_model("timm", "test_resnet", {"pretrained": "false"}, etx.Context())
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": 112}, model=model.module))
    torch.testing.assert_close(first_sample(model, PHOTO, 3, 112, 112)["x"][0], transform(Image.open(PHOTO)))
    model = load_model("torchvision", "squeezenet1_1", {"pretrained": "false"}, etx.Context())
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms(crop_size=112, resize_size=128)
    torch.testing.assert_close(first_sample(model, PHOTO, 3, 112, 112)["x"][0], transform(Image.open(PHOTO)))


@pytest.mark.parametrize(
    "processor",
    [
        lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}),
        lambda: hf.EfficientNetImageProcessor(rescale_offset=True, size={"height": 64, "width": 64}, crop_size=None),
    ],
)
def test_a_cameras_pixels_give_what_the_processors_do(tmp_path, processor):
    plain = image_model(tmp_path, processor())
    camera = load_model("hf", str(tmp_path), {"camera": "true"}, etx.Context())
    pixels = first_sample(camera, PHOTO, 24, 32, 3)["pixel_values"]
    assert (pixels.dtype, pixels.shape) == (torch.uint8, (1, 24, 32, 3))
    expected = first_sample(plain, PHOTO, 3, 24, 32)["pixel_values"]
    torch.testing.assert_close(camera.module.camera_input(pixels), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(camera.module(pixel_values=pixels), plain.module(expected), atol=1e-3, rtol=1e-3)
    Image.new("RGB", (80, 80), (200, 100, 0)).save(tmp_path / "orange.png")
    assert first_sample(camera, tmp_path / "orange.png", 24, 32, 3)["pixel_values"][0, 9, 9].tolist() == [200, 100, 0]
    assert not {"mean", "std", "do_flip_channel_order"} & set(camera.source["preprocessing"])
