"""``xnnpack/int4`` on tiny random language models, whose widths are no powers of two."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import etx
from etx_plugin_common import guesses
from etx_plugin_hub import Generator
from etx_plugin_hub.generating.guessing import Guesser
from etx_plugin_hub.models.huggingface.generation import tasks

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")
WIDTHS = {
    "hidden_size": 120,
    "intermediate_size": 200,
    "head_dim": 20,
    "num_attention_heads": 6,
    "initializer_range": 0.06,
}
MODELS = {
    "llama": WIDTHS | {"vocab_size": 8200, "tie_word_embeddings": True, "num_hidden_layers": 1},
    "qwen3": WIDTHS | {"hidden_size": 96, "intermediate_size": 144, "head_dim": 24},
    "gemma2": WIDTHS | {"vocab_size": 8200, "tie_word_embeddings": True},
    "phi3": WIDTHS,
    "gpt2": {"n_embd": 90, "n_head": 3, "initializer_range": 0.06},
    "gpt_neox": WIDTHS | {"intermediate_size": 250},
}
PROMPT = "the sisters walked down to the harbour, and the sisters walked down to"
RUNNER = """
import json, sys
import executorch.extension.llm.custom_ops.custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
pieces, settings = [], GenerationConfig(echo=False, max_new_tokens=12, temperature=0)
TextLLMRunner("chat.pte", "chat.pte.files/tokenizer.json").generate(sys.argv[1], settings, pieces.append)
assert "etx" not in sys.modules
json.dump(pieces, open("pieces.json", "w"))
"""


@torch.no_grad()
def with_outliers(model):
    """As in a trained model, so that rotations pay. It also keeps to ASCII words, and so repeats itself at times."""
    for name, weight in model.model.named_parameters():
        if weight.dim() == 2 and any(part in name for part in ("attn", "attention", "mlp")):
            weight.scatter_(1, torch.randint(weight.shape[1], (len(weight), 1)), 0.4)
        elif "norm" in name:
            weight += 0.2 * torch.randn_like(weight)
    texts = model.tokenizer.batch_decode([[token] for token in range(len(model.tokenizer))])
    words = [token for token, text in enumerate(texts) if text.isascii() and text.strip().isalpha()][::12]
    model.model.get_output_embeddings().weight[words] *= 3
    model.model.save_pretrained(model.folder)
    return model


@pytest.fixture(scope="module")
def exported(tiny):
    @functools.cache
    def export(kind):
        model = with_outliers(tiny(kind, **MODELS[kind]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                tasks, "_CHUNK", 48 if kind == "llama" else 12
            )  # So that a sliding window's ring wraps round.
            return etx.export(model.name, None, "xnnpack/int4", model_options={"task": model.task})

    return export


def program_of(result):
    return etx.Program(result.buffer, result.manifest, result.files)


@pytest.mark.parametrize("kind", MODELS)
def test_it_passes_and_guesses_change_no_token(exported, kind):
    result = exported(kind)
    assert 0 < result.manifest["verification"]["kl_divergence"] < 0.25
    assert result.manifest["quantization"]["weight_share"] > 0.9
    changed = {name for name, outcome in result.manifest["pass_results"].items() if outcome == "changed"}
    assert {"common/rotate", "common/gptq", "common/guesses"} <= changed
    assert ("common/shortlist" in changed) == (kind in ("llama", "gemma2", "gpt2"))

    program, counts = program_of(result), []
    method = program.method("forward")
    program.method = lambda _: lambda tokens, position: counts.append(tokens.shape[1]) or method(tokens, position)
    for temperature in (0, 0.7):
        runs = []
        for guess in (False, True):
            counts.clear(), torch.manual_seed(0)
            runs.append(
                (Generator(program, guess=guess).generate(PROMPT, raw=True, temperature=temperature), counts[:])
            )
        (plain, plain_counts), (guessed, guessed_counts) = runs
        assert (guessed.tokens, guessed.stop_reason) == (plain.tokens, "context")
        assert temperature or len(guessed_counts) < len(plain_counts)


def test_a_negative_position_gives_the_logits_of_the_last_eight_tokens(exported):
    program, tokens = program_of(exported("llama")), torch.randint(320, (1, 30))
    alone = torch.cat([program(tokens[:, [place]], torch.tensor([place]))["logits"] for place in range(30)])
    for start, end in ((0, 1), (0, 30), (20, 23), (29, 30)):
        rows = program(tokens[:, start:end], torch.tensor([-1 - start]))["logits"]
        assert torch.equal(rows, alone[max(start, end - 8) : end])
        assert torch.equal(program(tokens[:, start:end], torch.tensor([start]))["logits"], alone[end - 1 : end])
    for position in (96, -97):
        with pytest.raises(etx.RunError):
            program(tokens[:, :1], torch.tensor([position]))


@pytest.mark.parametrize("recipe", ["int4", "int8-dynamic"])
def test_a_draft_puts_fitted_layers_back_in_float(tiny, recipe):
    model = with_outliers(tiny("llama", **MODELS["llama"]))
    draft = etx.Draft([model.name, "-M", f"task={model.task}", "-r", f"xnnpack/{recipe}", "-O", "cache_bits=32"])
    rounded, in_float = (draft.accuracy(names, 2) for names in ((), list(draft.modules)))
    assert in_float["sqnr_db"] > rounded["sqnr_db"] + 6
    assert in_float["kl_divergence"] < rounded["kl_divergence"] / 4


def test_wrong_rows_for_guesses_fail_the_export(tiny, monkeypatch):
    def reversed_rows(*given, usual=guesses._indices):
        return (usual(*given)).flip(0)

    monkeypatch.setattr(guesses, "_indices", reversed_rows)
    model = tiny("llama", num_hidden_layers=1)
    with pytest.raises(etx.VerificationError, match="(?s)guessed tokens get other logits.*--skip-pass common/guesses"):
        etx.export(model.name, None, "xnnpack/fp32", model_options={"task": model.task}, passes=["common/guesses"])


@pytest.mark.parametrize(
    ("tokens", "most", "expected"),
    [
        ([1], 7, []),
        ([1, 2, 3, 2], 7, []),
        ([1, 2, 3, 4, 9, 1, 2], 7, [3]),
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 8, 1, 2, 3], 7, [4, 5]),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], 1, [4]),
        ([5] * 31, 7, [5]),
        ([5] * 32, 7, []),
    ],
)
def test_a_longer_match_gets_more_guesses(tokens, most, expected):
    assert Guesser().guess(tokens, most) == expected


def test_executorchs_runner_and_the_cpp_chat_give_the_same_text(exported, cli):
    exported("llama").save("chat.pte")
    command = ("generate", "chat.pte", PROMPT, "--no-guess", "--json", "--max-tokens")
    subprocess.run([sys.executable, "-c", RUNNER, PROMPT], check=True, capture_output=True)
    assert "".join(json.loads(Path("pieces.json").read_text())) == cli(*command, 12, "--raw").json["text"]

    if not all(map(shutil.which, ("cmake", "g++", "make"))) and not os.environ.get("CI"):
        pytest.skip("needs cmake, g++ and make")
    assert cli("bundle", "chat.pte", "--for", "cpp", "-o", "app").code == 0
    assert "kMostGuesses = 7" in Path("app/app.cpp").read_text()
    for step in ("cmake -S app -B b -DCMAKE_BUILD_TYPE=Debug", "cmake --build b", "ctest --test-dir b"):
        subprocess.run(step.split(), check=True)
    for most in (2, 30):
        printed = subprocess.run(["b/app", PROMPT, str(most)], capture_output=True, check=True, text=True)
        assert printed.stdout == cli(*command, most).json["text"] + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_an_encoder_and_a_decoder(tiny, kind):
    model = tiny(kind, vocab_size=8200, **({"init_std": 0.05} if kind == "whisper" else {}))
    manifest = etx.export(model.name, None, "xnnpack/int4", model_options={"task": model.task, "context": 40}).manifest
    assert manifest["pass_results"]["common/shortlist"] == "changed"
    assert manifest["verification"]["kl_divergence"] > 0
