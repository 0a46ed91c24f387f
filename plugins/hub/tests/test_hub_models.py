"""Each task, on tiny models in local folders, and the errors."""

import json
import math
import shutil
import string
import subprocess
import sys

import pytest
import torch
import transformers as hf

import etx
from etx_plugin_hub import load_model
from etx_plugin_hub.model import BUILTIN

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "the", "and", "of", "a", "was"]


def tokenizer():
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(dict.fromkeys(TOKENS))})


def bert(kind):
    return lambda: (kind(hf.BertConfig(vocab_size=40, **SMALL)), tokenizer())


def vit(kind):
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    return lambda: (kind(hf.ViTConfig(image_size=16, patch_size=8, **SMALL)), processor)


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    return hf.ResNetForImageClassification(config), hf.ConvNextImageProcessor(size={"shortest_edge": 16})


def whisper():
    sizes = {f"{part}_{key}": 1 for part in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    config = hf.WhisperConfig(d_model=8, max_source_positions=50, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    return hf.WhisperForConditionalGeneration(config), hf.WhisperFeatureExtractor(chunk_length=1)


def wav2vec2():
    convolutions = {"conv_dim": (4, 4), "conv_stride": (40, 40), "conv_kernel": (40, 40), "num_conv_pos_embeddings": 3}
    config = hf.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **convolutions, **SMALL)
    return hf.Wav2Vec2ForCTC(config), hf.Wav2Vec2FeatureExtractor()


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2)), tokenizer()


TASKS = {
    "embedding": (bert(hf.BertForMaskedLM), ["last_hidden_state"]),
    "text-classification": (bert(hf.BertForSequenceClassification), ["logits"]),
    "token-classification": (bert(hf.BertForTokenClassification), ["logits"]),
    "question-answering": (bert(hf.BertForQuestionAnswering), ["start_logits", "end_logits"]),
    "causal-lm": (gpt2, ["logits"]),
    "image-classification": (resnet, ["logits"]),
    "image-features": (vit(hf.ViTModel), ["last_hidden_state", "pooler_output"]),
    "speech-encoder": (whisper, ["last_hidden_state"]),
    "speech-ctc": (wav2vec2, ["logits"]),
}


@pytest.fixture
def saved(tmp_path):
    def save(task):
        for part in TASKS[task][0]():
            part.save_pretrained(tmp_path / "my model")
        return f"hf:{tmp_path / 'my model'}"

    return save


@pytest.fixture
def export(install, cli):
    install("cpu", "@hook\ndef get_supported_recipes(): return [etx.RecipeSpec('fp32', '')]\n"
            "@hook\ndef create_recipe(): return etx.ExportRecipe()")  # fmt: skip
    return lambda model, *flags: cli("export", model, "-r", "cpu/fp32", "-o", "a.pte", "--json", *flags)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_recognised_and_verified_on_built_in_samples(saved, export, tmp_path, task):
    manifest = export(saved(task)).json
    assert (manifest["source"]["task"], manifest["source"]["id"]) == (task, "my model")
    assert [item["name"] for item in manifest["methods"]["forward"]["outputs"]] == TASKS[task][1]
    assert (manifest["verification"]["status"], manifest["verification"]["data"]) == ("passed", "built-in")
    assert any("built-in" in note for note in manifest["notes"])
    assert any("task=text-generation" in note for note in manifest["notes"]) == (task == "causal-lm")
    assert bool(manifest["source"]["labels"]) == task.endswith("classification")
    assert str(tmp_path) not in json.dumps(manifest)


def test_generation_needs_no_backend(saved, export, cli):
    verification = export(saved("causal-lm"), "-M", "task=text-generation", "-M", "context=16").json["verification"]
    assert verification["kl_divergence"] < 1e-6
    assert len(cli("generate", "a.pte", "a b", "--max-tokens", "5", "--json").json["tokens"]) == 5


def test_shapes_carry_over_and_a_cut_is_reported(saved, export, tmp_path):
    (tmp_path / "a.csv").write_text("id;line\n" + "".join(f"{n};{'a b ' * n}\n" for n in range(1, 9)))
    flags = ("--input", "input_ids=2x9", "--dynamic", "input_ids:1=1..12", "--eval", "a.csv", "--max-samples", "3")
    manifest = export(saved("text-classification"), *flags, "-M", "text_column=line").json
    shapes = [item["shape"] for item in manifest["methods"]["forward"]["inputs"]]
    assert [(batch, length["max"]) for batch, length in shapes] == [(2, 12)] * 3
    assert manifest["verification"]["samples"] == 3
    assert any("Only 3 of the evaluation samples" in note for note in manifest["notes"])


def test_a_metric_counts_each_text_once_and_no_padding(saved, export):
    """The eight built-in sentences leave a short batch."""
    name, flags = saved("causal-lm"), ("--input", "input_ids=3x40", "--metric", "perplexity")
    found = export(name, *flags).json["verification"]["metrics"]["perplexity"]
    model = hf.AutoModelForCausalLM.from_pretrained(name.removeprefix("hf:"))
    texts = (BUILTIN / "sentences.txt").read_text(encoding="utf-8").splitlines()
    tokens = [tokenizer()(text, truncation=True, max_length=40, return_tensors="pt") for text in texts]
    losses = [(model(**t, labels=t["input_ids"]).loss.item(), t["input_ids"].numel() - 1) for t in tokens]
    mean = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    assert (found["samples"], found["program"]) == (8, pytest.approx(math.exp(mean), rel=1e-5))


def test_another_image_size(saved, export, tmp_path):
    shutil.copytree(BUILTIN, tmp_path / "photos")
    outcome = export(saved("image-classification"), "--input", "1x3x24x32", "--eval", "photos")
    assert outcome.json["verification"]["samples"] == 4
    assert "CREDITS.md" in outcome.err


def test_the_manifest_names_none_of_the_users_samples(saved, export, tmp_path):
    (folder := tmp_path / "secret-set").mkdir()
    (folder / "secret-table.csv").write_text("text,label\na b,0\nb c,1\n")
    (folder / "secret-plan.pdf").touch()
    outcome = export(saved("text-classification"), "--eval", "secret-set")
    assert "In secret-set: secret-plan.pdf." in outcome.err
    written = (tmp_path / "a.pte.json").read_text()
    assert "1 file among the samples was left out" in written
    assert "secret" not in written


def test_calibration_samples_are_held_back(saved, tmp_path):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    class Quantizer(xnnpack.XNNPACKQuantizer):
        def transform_for_annotation(self, model):
            return model

    quantizer = Quantizer().set_operator_type(
        torch.ops.aten.linear.default, xnnpack.get_symmetric_quantization_config()
    )
    recipe = etx.ExportRecipe(quantization_recipe=etx.QuantizationRecipe(quantizers=[quantizer]))
    (tmp_path / "a.txt").write_text("".join(f"{letter} and the\n" for letter in "abcdefghijk"))
    manifest = etx.export(saved("embedding"), recipe=recipe, calibration=tmp_path / "a.txt").manifest
    assert manifest["quantization"]["calibration_samples"] == 9
    assert (manifest["verification"]["data"], manifest["verification"]["samples"]) == ("held-out", 2)


@pytest.mark.parametrize(("scheme", "name"), [("timm", "resnet10t"), ("torchvision", "squeezenet1_1")])
def test_timm_and_torchvision(scheme, name):
    context = etx.Context()
    model = load_model(scheme, name, {"pretrained": "false"}, context)
    assert model.module(**model.example_inputs).shape == (1, 1000)
    assert "tench" in model.source["labels"][0]
    assert model.source["preprocessing"]["mean"] == [0.485, 0.456, 0.406]
    assert "random" in context.warnings[0]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("timm:resnet18.a1_in1", (), "Did you mean resnet18.a1_in1k?"),
        ("torchvision:resnet19", (), "Did you mean resnet1"),
        ("torchvision:fcn_resnet50", (), "no image classifier"),
        ("hf:./gone", (), "does not exist"),
        ("hf:", (), "names no model"),
        ("hf:a/b", ("-M", "taks=embedding"), "task, text_column"),
        ("demo:digits", ("-M", "task=embedding"), "demo: models take no options"),
    ],
)
def test_a_short_error(export, model, flags, words):
    export(model, *flags).assert_error(2, words)


def test_an_unsupported_task_and_a_head_with_no_weights(saved, export, tmp_path):
    hf.CLIPConfig(architectures=["CLIPModel"]).save_pretrained(tmp_path / "clip")
    export("hf:clip").assert_error(2, "CLIPModel", "not supported")
    export(saved("embedding"), "-M", "task=question-answering").assert_error(2, "random results")


def test_remote_code_runs_only_when_asked_for(saved, export, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "own" / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}')
    export("hf:own").assert_error(2, "-M trust_remote_code=true")
    assert export(saved("image-classification"), "-M", "trust_remote_code=true").code == 0
    cli("verify", "a.pte", "hf:own").assert_error(2, "-M trust_remote_code=true")
    assert not (tmp_path / "ran").exists()
    export("hf:own", "-M", "trust_remote_code=true")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "RepoNotFound", "unknown"),
        (403, "GatedRepo", "gated"),
        (404, "RevisionNotFound", "no such revision"),
        (0, "", "unreachable"),
    ],
)
def test_a_model_that_cannot_be_had(export, monkeypatch, tmp_path, status, code, words):
    """On a server of the test's own, which stands in for the Hub."""
    import http.server
    import threading

    from huggingface_hub import constants

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not status)
        export("hf:someone/model@v1").assert_error(2, "hf:someone/model@v1", words)
        server.shutdown()


def test_listings_import_neither_torch_nor_transformers():
    script = "import etx, sys; etx.list_recipes(); assert 'etx_plugin_hub' in sys.modules; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert not {"torch", "transformers", "timm", "PIL", "numpy"} & set(loaded)
