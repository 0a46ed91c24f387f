"""The app and the tokenizer of a C++ bundle of a program that generates."""

import json
import random
import subprocess
from pathlib import Path

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as split
from torch import nn

import etx
from etx_plugin_deploy.bundle import chat, tokenizer
from etx_plugin_deploy.bundle.rendering import TEMPLATES

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }} </s>{% endfor %}<s>assistant:"
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA_3 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [
    *["the", " sky", "Is", " blue", "'s", "'LL", " ", "  ", "\n", "\r\n", "\t", "12345", "½", "?!", "_", "-", "^]\\["],
    *["é", "東京", "🙂", "\u00a0", "\u3000", "\x1f", "नमस्ते", "<think>"],
]


def texts(count):
    chance = random.Random(0)
    return ["x" + "".join(chance.choices(PIECES, k=chance.randint(0, 12))) for _ in range(count)]


def trained(kind):
    """As the family of that name has it."""
    is_over_bytes = kind in ("smollm", "llama 3")
    result = Tokenizer(models.BPE(byte_fallback=not is_over_bytes, ignore_merges=kind == "llama 3"))
    result.decoder = decoders.ByteLevel()
    if kind == "smollm":
        result.pre_tokenizer = split.Sequence([split.Digits(True), split.ByteLevel(False)])
    elif kind == "llama 3":
        result.pre_tokenizer = split.Sequence(
            [split.Split(Regex(LLAMA_3), "isolated"), split.ByteLevel(False, use_regex=False)]
        )
    elif kind == "mistral":
        result.pre_tokenizer = split.Metaspace(prepend_scheme="first", split=False)
    elif kind == "llama 2":
        result.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        result.normalizer, result.pre_tokenizer = (
            normalizers.Replace(" ", "▁"),
            split.Split(" ", "merged_with_previous"),
        )
    special = ["<s>", "</s>", *([] if is_over_bytes else (f"<0x{byte:02X}>" for byte in range(256)))]
    alphabet = split.ByteLevel.alphabet() if is_over_bytes else []
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    result.train_from_iterator([text.replace("🙂", "") for text in texts(300)], trainer)
    saved = json.loads(result.to_str())
    result = Tokenizer.from_str(json.dumps(saved | {"added_tokens": saved["added_tokens"][:2]}))
    result.add_tokens(["<think>"] * (kind != "llama 2"))
    result.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return result


def converted(real, around=None):
    return tokenizer.converted(chat.Chat(None, 64, [], around, real.to_str().encode(), {}, [], []))


def test_the_tokens_are_the_real_tokenizers(needs, tmp_path):
    sources = [Path(__file__).with_name("encode.cpp"), TEMPLATES / "cpp/tokenizer.cpp"]
    subprocess.run(
        [*needs("g++"), "-std=c++17", f"-I{sources[1].parent}", *sources, "-o", tmp_path / "encode"], check=True
    )
    for kind in ("smollm", "llama 3", "llama 2", "mistral", "gemma"):
        real = trained(kind)
        for around in (None, ("<s>user\n", " </s><s>assistant\n"), ("Q: ", "\nA:")):
            tokens, samples = converted(real, around), texts(200)
            (tmp_path / "tables").write_bytes(tokens.content)
            given = [tokens.before + text.encode() + tokens.after for text in samples]
            lines = subprocess.run([tmp_path / "encode", tmp_path / "tables", *given], capture_output=True, check=True)
            for text, line in zip(samples, lines.stdout.splitlines(), strict=True):
                wanted = real.encode(text.join(around) if around else text, add_special_tokens=not around).ids
                assert [*tokens.first, *map(int, line.split()), *tokens.last] == wanted, (kind, around, text)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("model", models.WordPiece({"a": 0})),
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", split.Sequence([split.Split(Regex(r"(?<=a)\w"), "isolated"), split.ByteLevel(False)])),
    ],
)
def test_another_kind_of_tokenizer_is_not_guessed_at(part, value):
    real = trained("smollm")
    setattr(real, part, value)
    with pytest.warns(etx.EtxWarning, match="no chat app"):
        assert converted(real) is None


class Decoder(nn.Module):
    """Its logits depend on every token so far, and on its place."""

    def __init__(self, size):
        super().__init__()
        self.table, self.head = nn.Embedding(size, 8), nn.Linear(8, size)
        self.register_buffer("cache", torch.zeros(1, 64, 1, 8))

    def forward(self, tokens, position):
        start = position.item()
        torch._check(start >= 0)
        torch.ops.llama.update_cache(self.table(tokens)[:, :, None], self.cache, start)
        weights = (torch.arange(64) < position + tokens.shape[1]) * torch.arange(1.0, 65)
        return self.head((weights[None] @ self.cache[0, :, 0]).sin())


def chat_model(real, **settings):
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    inputs = (torch.ones(1, 2, dtype=torch.long), torch.tensor([0]))
    return etx.Model(
        Decoder(real.get_vocab_size()).eval(),
        inputs,
        dynamic_shapes={"tokens": {1: torch.export.Dim("tokens", max=5)}, "position": None},
        logits_method="forward",
        constant_methods={"get_max_context_len": 64, "get_vocab_size": real.get_vocab_size(), "get_eos_ids": [1]},
        files={
            "tokenizer.json": real.to_str().encode(),
            "generation.json": json.dumps({"chat_template": TEMPLATE, **settings}).encode(),
        },
    )


def test_a_setting_that_the_android_chat_lacks_is_named(cli, export):
    settings = {"repetition_penalty": 1.2, "stop_strings": ["x"], "no_repeat_ngram_size": 0, "max_length": 4096}
    export(chat_model(trained("smollm"), **settings), portable=True).save("chat.pte")
    outcome = cli("bundle", "chat.pte", "--for", "android", "-o", "app")
    assert "does not apply the model's repetition_penalty, stop_strings, so" in outcome.err
    assert "`repetition_penalty`, `stop_strings`, so" in Path("app/README.md").read_text()


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
def test_the_app_prints_the_models_answer(needs, cli, export):
    needs("cmake", "g++", "make")
    real, favoured = trained("smollm"), 40
    settings = {"sequence_bias": [[[favoured], 99.0]], "no_repeat_ngram_size": 1, "stop_strings": "never said"}
    export(chat_model(real, **settings), portable=True).save("chat.pte")
    assert cli("bundle", "chat.pte", "--for", "cpp", "-o", "app").code == 0
    for command in ("cmake -S app -B b -DCMAKE_BUILD_TYPE=Debug", "cmake --build b", "ctest --test-dir b"):
        subprocess.run(command.split(), check=True)

    tokens, program = (
        real.encode("<s>user\nIs the sky blue? </s><s>assistant:", add_special_tokens=False).ids,
        etx.load("chat.pte"),
    )
    length = len(tokens)
    for position in range(length + 11):
        logits = program(torch.tensor([tokens[position : position + 1]]), torch.tensor([position]))
        logits[0, favoured] += 99
        logits[0, tokens] = -torch.inf
        tokens += [int(logits.argmax())] * (position + 1 >= length)
    assert tokens[length] == favoured
    printed = subprocess.run(["b/app", "Is the sky blue?", "12"], capture_output=True, check=True)
    assert printed.stdout.decode(errors="replace") == real.decode(tokens[length:]).replace("\x1b", "?") + "\n"
    assert printed.stderr == b""
    assert b"must have 1 to 63 tokens" in subprocess.run(["b/app", "🙂" * 30], capture_output=True, check=False).stderr
