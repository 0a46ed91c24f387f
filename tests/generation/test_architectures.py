"""Programs of tiny random models give the tokens that transformers gives."""

import numpy as np
import pytest
import soundfile

import etx
from etx_plugin_hub import Generator
from etx_plugin_hub.generating.windows import windows
from etx_plugin_hub.models.huggingface.generation import tasks

PROMPT = "When the storm had passed, the sisters walked"
ARCHITECTURES = [
    *("llama", "qwen3", "phi3", "mistral", "qwen2", "gemma2", "gemma3_text", "gpt2", "opt", "gpt_neox", "olmo2"),
    *("granite", "cohere2", "glm4", "starcoder2", "mixtral", "gpt_oss", "deepseek_v3", "t5", "bart", "m2m_100"),
]
# CI runs a decoder in groups, and Whisper as the README shows it.
IN_CI = [("mistral", "int4-grouped"), ("whisper", "int8-dynamic")]
QUANTIZED = [
    pytest.param(kind, recipe, marks=[] if (kind, recipe) in IN_CI else pytest.mark.slow)
    for kind in ("mistral", "gpt2", "t5", "whisper")
    for recipe in ("int8-dynamic", "int4-grouped", "int8-static")
]


def exported(model, recipe="xnnpack/fp32", context=64, **arguments):
    result = etx.export(model.name, None, recipe, model_options={"task": model.task, "context": context}, **arguments)
    return result.manifest, Generator(etx.Program(result.buffer, result.manifest, result.files))


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that a short context has prompts in chunks, and a sliding window's ring wraps round."""
    monkeypatch.setattr(tasks, "_CHUNK", 6)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_32_greedy_tokens_equal_those_of_transformers(tiny, kind):
    model = tiny(kind)
    manifest, generator = exported(model)
    assert manifest["verification"]["kl_divergence"] < 1e-6
    for prompt in (PROMPT, "The city", PROMPT):
        expected = model.greedy(prompt)
        assert len(set(expected)) > 2
        assert generator.generate(prompt, raw=True, max_tokens=32).tokens == expected


def test_speech_in_one_window_and_in_several(tiny, tmp_path):
    model = tiny("whisper")
    _, generator = exported(model, context=40)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 28_000).astype(np.float32)
    noise[12_400:15_600] = 0

    def expected(waveform, count):
        return model.greedy(model.extractor(waveform, sampling_rate=16_000, return_tensors="pt").input_features, count)

    assert generator.transcribe(noise[:9000], max_tokens=32).tokens == expected(noise[:9000], 32)
    soundfile.write(tmp_path / "long.wav", noise, 16_000, "FLOAT")
    whole = generator.transcribe(tmp_path / "long.wav")
    first, second = windows(noise, 16_000, 16_000)
    assert len(first) == pytest.approx(14_000, abs=2)
    assert (whole.tokens, whole.stop_reason) == (expected(first, 39) + expected(second, 39), "context")
    with pytest.raises(etx.UsageError, match="takes audio"):
        generator.generate("A prompt")


@pytest.mark.filterwarnings("ignore::etx.EtxWarning")
@pytest.mark.parametrize(("kind", "recipe"), QUANTIZED)
def test_quantized_recipes(tiny, kind, recipe):
    manifest, _ = exported(tiny(kind), f"xnnpack/{recipe}", context=40, max_kl=20)
    assert manifest["quantization"]["weight_share"] > 0.8
    assert manifest["verification"]["kl_divergence"] > 0


@pytest.mark.parametrize(("kind", "name"), [("mamba", "MambaFor"), ("lfm2", "with conv layers"), ("bloom", "BloomFor")])
def test_what_cannot_keep_a_cache_is_refused_by_name(tiny, kind, name):
    with pytest.raises(etx.UsageError, match=name) as raised:
        exported(tiny(kind))
    assert raised.value.code == "unsupported-model"


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("llama", {"task": "text-generation", "context": 97}, "over the limit of 96 tokens"),
        ("t5", {"context": 200_000}, "over the limit of 131,072 tokens"),
        ("llama", {"task": "text2text-generation"}, "no encoder-decoder"),
        ("t5", {"task": "text-generation"}, "an encoder-decoder"),
        ("llama", {"context": 32}, "context applies to a task that generates"),
    ],
)
def test_options_that_do_not_fit(tiny, kind, options, words):
    with pytest.raises(etx.UsageError, match=words):
        etx.export(tiny(kind).name, None, "xnnpack/fp32", model_options=options)
