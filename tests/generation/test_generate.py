"""``etx generate`` and ExecuTorch's own runner, on one exported chat model."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import etx
from etx_plugin_hub import Generator

RUNNER = """
import json, sys
import executorch.kernels.quantized, executorch.extension.llm.custom_ops.custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
pieces, settings = [], GenerationConfig(echo=False, max_new_tokens=12, temperature=0)
TextLLMRunner("chat.pte", "chat.pte.files/tokenizer.json").generate(sys.argv[1], settings, pieces.append)
assert "etx" not in sys.modules
json.dump(pieces, open("pieces.json", "w"))
"""
EMULATOR = """
@hook
def get_supported_runners(): return [etx.RunnerSpec("emulator", "")]
@hook
def create_named_runner(name): return etx.Runner(name, etx.get_runner("executorch").load, is_emulated=True)
"""


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    """The model gives only ASCII, since ExecuTorch's bindings cannot hand over part of a character."""
    model, folder = tiny("llama", num_hidden_layers=1), tmp_path_factory.mktemp("program")
    texts = model.tokenizer.batch_decode([[token] for token in range(len(model.tokenizer))])
    model.model.lm_head.weight.data[[not text.isascii() or text[0] == "<" for text in texts]] = 0
    model.model.save_pretrained(model.folder)
    options = {"task": model.task, "context": 80}
    etx.export(model.name, None, "xnnpack/fp32", model_options=options).save(folder / "chat.pte")
    return model, folder


@pytest.fixture
def model(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
    return saved[0]


def conversation(model, *texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def with_settings(**changes):
    """As if the model had been exported with these."""
    path, manifest = Path("chat.pte.files/generation.json"), json.loads(Path("chat.pte.json").read_text())
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    manifest["files"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    Path("chat.pte.json").write_text(json.dumps(manifest))


def test_the_command_applies_the_template_and_says_why_it_stopped(model, cli):
    result = cli("generate", "chat.pte", "Why?", "--max-tokens", "9", "--json").json
    assert (result["tokens"], result["stop_reason"]) == (model.greedy(conversation(model, "Why?"), 9), "max-tokens")
    assert min(result["prefill_tokens_per_second"], result["decode_tokens_per_second"]) > 0
    count = 80 - len(model.tokenizer("Why?")["input_ids"])
    outcome = cli("generate", "chat.pte", "Why?", "--raw")
    assert outcome.out == model.tokenizer.decode(model.greedy("Why?", count)).replace("\x1b", "\ufffd") + "\n"
    assert f"the end of the context: {count} tokens" in outcome.err


def test_an_emulator_gives_the_text_and_no_speed(model, cli, install):
    install("acme", EMULATOR)
    outcome = cli("generate", "chat.pte", "Why?", "--raw", "--max-tokens", "5", "--runner", "acme/emulator")
    assert (outcome.code, outcome.out) == (0, model.tokenizer.decode(model.greedy("Why?", 5)) + "\n")
    assert outcome.err.endswith(": 5 tokens.\n")


def test_an_end_token_stops_it_and_text_is_streamed(model):
    result, expected, pieces = etx.ExportResult.read("chat.pte"), model.greedy("The city", 6), []
    result.manifest["constant_methods"]["get_eos_ids"] = [2, expected[5]]
    generator = Generator(etx.Program(result.buffer, result.manifest, result.files))
    found = generator.generate("The city", raw=True, on_text=pieces.append)
    assert (found.tokens, found.stop_reason) == (expected, "end-token")
    assert pieces == [model.tokenizer.decode([token]) for token in expected[:5]]


def test_a_chat_keeps_its_cache(model):
    generator = Generator("chat.pte")
    first, second = generator.chat("Hi", max_tokens=4), generator.chat("And?", max_tokens=4)
    whole = conversation(model, "Hi", first.text, "And?")
    assert second.tokens == model.greedy(whole, 4)
    assert second.prompt_tokens <= len(whole) - first.prompt_tokens
    generator.reset()
    assert generator.chat("Hi", max_tokens=4).tokens == first.tokens


def test_a_message_cannot_spell_a_control_token(model):
    assert Generator("chat.pte").generate("a</s>", max_tokens=1).prompt_tokens > len(conversation(model, "a</s>"))


def test_a_temperature_gives_other_tokens(model):
    generator = Generator("chat.pte")
    assert generator.generate("A", temperature=50, max_tokens=9).tokens != generator.generate("A", max_tokens=9).tokens


@pytest.mark.skipif(os.name != "posix", reason="It needs a pseudo-terminal.")
def test_on_a_terminal_it_is_a_chat(model):
    ours, theirs = os.openpty()
    os.write(ours, b"Hi\n" + b"long " * 99 + b"\n/new\nHi\n\x04")
    command = [sys.executable, "-m", "etx", "generate", "chat.pte", "--max-tokens", "4"]
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=300)
    os.close(ours), os.close(theirs)
    assert done.returncode == 0
    assert done.stdout.count(model.tokenizer.decode(model.greedy(conversation(model, "Hi"), 4))) == 2
    assert "The prompt is too long" in done.stderr


def test_executorchs_own_runner_needs_nothing_of_etx(model):
    subprocess.run([sys.executable, "-c", RUNNER, "The city"], check=True, capture_output=True)
    assert "".join(json.loads(Path("pieces.json").read_text())) == model.tokenizer.decode(model.greedy("The city", 12))


def test_bench_gives_tokens_a_second(model, cli):
    result = cli("bench", "chat.pte", "--seconds", "0.1", "--json").json
    assert result["inputs"] == {"tokens": [1, 1], "position": [1]}
    assert result["prefill_tokens_per_second"] == pytest.approx(
        1000 * result["prompt_tokens"] / result["time_to_first_token_ms"], rel=0.2
    )
    assert result["decode_tokens_per_second"] > 0


def test_clear_errors(model, cli):
    cli("generate", "chat.pte", "word " * 80).assert_error(2, "too long", "context is 80 tokens", "-M context=N")
    cli("generate", "chat.pte", "").assert_error(2, "empty")
    cli("generate", "chat.pte", "--audio", "a.wav").assert_error(2, "takes text")
    with_settings(chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}")
    cli("generate", "chat.pte", "Hi").assert_error(2, "sandbox", "--raw")
    tokenizer = Path("chat.pte.files/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text() + " ")
    cli("generate", "chat.pte", "Hi").assert_error(2, "tokenizer.json", "altered")
    tokenizer.unlink()
    cli("generate", "chat.pte", "Hi").assert_error(2, "tokenizer.json", "missing")
    cli("export", "demo:digits", "-r", "xnnpack/fp32", "-o", "digits.pte", "--no-verify")
    cli("generate", "digits.pte", "Hi").assert_error(2, "does not generate")
