"""Pretrained models by name, and the README's lines."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import soundfile
import transformers as hf

from etx_plugin_hub.model import BUILTIN

pytestmark = pytest.mark.slow
README = Path(__file__).parents[2] / "README.md"
OPENING = "Once upon a time, in a village by the sea, there"
STORY = "translate English to German: " + (BUILTIN / "passages.txt").read_text().splitlines()[1]


@pytest.fixture
def generated(cli):
    def run(name, task, *given):
        cli("export", f"hf:{name}", "-M", f"task={task}", "-r", "xnnpack/fp32", "-o", "a.pte", "--no-cache")
        return cli("generate", "a.pte", *given, "--max-tokens", "32", "--json").json["tokens"]

    return run


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_language_models(generated, name):
    inputs = hf.AutoTokenizer.from_pretrained(name)(OPENING, return_tensors="pt")
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    expected = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    assert len(expected) == 32
    assert generated(name, "text-generation", OPENING, "--raw") == expected


def test_t5(generated):
    name = "google-t5/t5-small"
    inputs = hf.AutoTokenizer.from_pretrained(name)(STORY, return_tensors="pt")
    expected = hf.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**inputs, max_new_tokens=32)[0, 1:].tolist()
    assert len(expected) == 32
    assert generated(name, "text2text-generation", STORY) == expected


def test_whisper(generated):
    name = "openai/whisper-tiny"
    speech = [value for path in sorted(BUILTIN.glob("*.flac")) for value in soundfile.read(path)[0]] * 2
    soundfile.write("talk.wav", speech, 16_000, "FLOAT")
    inputs = hf.AutoFeatureExtractor.from_pretrained(name)(speech, sampling_rate=16_000, return_tensors="pt")
    expected = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(**inputs, max_new_tokens=99)[0].tolist()
    assert len(expected) >= 32
    assert generated(name, "speech-to-text", "--audio", "talk.wav") == expected[:32]


@pytest.mark.parametrize(("program", "word", "most_bytes"), [("chat.pte", "blue", 92e6), ("ears.pte", " he ", 45e6)])
def test_the_readme_works_as_typed(cli, program, word, most_bytes):
    shutil.copy(BUILTIN / "speech-1.flac", "talk.flac")
    lines = re.findall(rf"^etx (.*{program}.*)$", README.read_text(), re.MULTILINE)
    export, generate = (cli(*shlex.split(line)) for line in lines)
    assert (export.code, generate.code) == (0, 0)
    assert word in generate.out.lower()
    assert Path(program).stat().st_size <= most_bytes
