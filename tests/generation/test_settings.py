"""Each setting of a ``generation_config.json`` gives transformers' greedy tokens, or is refused by name."""

import functools
import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf

import etx
from etx_plugin_deploy.bundle import chat, names
from etx_plugin_deploy.bundle.rendering import TEMPLATES
from etx_plugin_hub import Generator, load_model
from etx_plugin_hub.generating import settings

PROMPT, COUNT = "When the storm had passed, the sisters walked", 20
CASES = [
    *("sequence_bias", "stop_strings", "one stop string", "encoder_repetition_penalty", "repetition_penalty"),
    *("exponential_decay_length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids"),
    *("min_length", "min_new_tokens", "forced tokens", "max_length", "max_new_tokens", "in their order"),
]


class Exported:
    """The program is exported once. Its side files are made anew, from the model's folder, for each set of settings."""

    def __init__(self, model):
        self.model, self.options = model, {"task": model.task, "context": 64}
        self.result = etx.export(model.name, None, "xnnpack/fp32", model_options=self.options)
        self.base = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_new_tokens": COUNT}
        self.base |= {"decoder_start_token_id": 1} if model.model.config.is_encoder_decoder else {}
        self.plain = self.expected({})[0]

    def load(self, given, context=None, **options):
        (self.model.folder / "generation_config.json").write_text(json.dumps(self.base | given))
        return load_model("hf", str(self.model.folder), self.options | options, context or etx.Context())

    def generator(self, given, **options):
        return self.with_files(self.load(given, **options).files)

    def with_files(self, files):
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        return Generator(etx.Program(self.result.buffer, self.result.manifest | {"files": digests}, files))

    def expected(self, given, prompt=PROMPT):
        """The new tokens, and the logits that each was chosen from."""
        model, tokenizer = self.model.model, self.model.tokenizer
        model.generation_config = hf.GenerationConfig(**self.base | given)
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        result = model.generate(**inputs, tokenizer=tokenizer, return_dict_in_generate=True, output_logits=True)
        return result.sequences[0, -len(result.logits) :].tolist(), torch.cat(result.logits)

    def case(self, name):
        """Its settings; the same without the one that it is about; and its prompt."""
        plain, tokenizer = self.plain, self.model.tokenizer
        ids = tokenizer(PROMPT)["input_ids"]
        first = 1 if self.model.model.config.is_encoder_decoder else len(ids)
        ending, favoured = {"sequence_bias": [[[2], 50.0]]}, {"sequence_bias": [[[ids[3]], 30.0], [[ids[4]], 29.0]]}
        spelling = {"sequence_bias": [[[plain[2], ids[0]], 90.0], [ids[:2], 90.0], [ids[1:3], 90.0]]}
        stop = tokenizer.decode(ids[:3])
        others, own = {
            "sequence_bias": ({}, {name: [[[plain[0]], -9.0], [[7], 2.0], [[7, 9], 50.0]]}),
            "stop_strings": (spelling, {name: ["never said", stop[1:-1] if len(stop) > 3 else stop]}),
            "one stop string": ({"sequence_bias": [[[plain[2], 1], 90.0]]}, {"stop_strings": "<s>"}),
            "encoder_repetition_penalty": ({}, {name: 9.0}),
            "repetition_penalty": (favoured, {name: 20.0}),
            "exponential_decay_length_penalty": ({}, {name: [3, 2.5]}),
            "no_repeat_ngram_size": (favoured, {name: 2}),
            "encoder_no_repeat_ngram_size": (spelling, {name: 3}),
            "bad_words_ids": ({}, {name: [[2], plain[3:5], [plain[9]]]}),
            "min_length": (ending, {name: first + 4}),
            "min_new_tokens": (ending | {"min_length": first + 9}, {name: 3}),
            "forced tokens": (
                {"forced_bos_token_id": 9, "forced_eos_token_id": 2, "sequence_bias": [[[9, 8], 50.0]]},
                {"begin_suppress_tokens": [8]},
            ),
            "max_length": ({}, {name: first + 6, "max_new_tokens": None, "forced_eos_token_id": 2}),
            "max_new_tokens": ({}, {name: 7}),
            "in their order": (
                favoured | {"suppress_tokens": [ids[4]], "remove_invalid_values": True, "min_new_tokens": 9},
                {
                    "repetition_penalty": 20.0,
                    "encoder_repetition_penalty": 1.5,
                    "exponential_decay_length_penalty": [2, 2.0],
                },
            ),
        }[name]
        return others | own, others, "a" if name == "forced tokens" else PROMPT


@pytest.fixture(scope="module")
def exported(tiny):
    layers = {"llama": {"num_hidden_layers": 1}, "bart": {"encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}}
    return functools.cache(lambda kind: Exported(tiny(kind, **layers[kind])))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_the_tokens_are_those_of_transformers(exported, kind, name):
    given, others, prompt = exported(kind).case(name)
    expected = exported(kind).expected(given, prompt)[0]
    assert expected != exported(kind).expected(others, prompt)[0]
    result = exported(kind).generator(given).generate(prompt, raw=True)
    assert result.tokens == expected
    assert (result.stop_reason == "stop-string") == ("stop_strings" in given)


def test_a_cpp_bundle_chooses_the_same_tokens(exported, tmp_path):
    if not shutil.which("g++") and not os.environ.get("CI"):
        pytest.skip("needs g++")
    assert set(chat.IN_CPP) == {*settings.PROCESSORS, *settings.STOPS}
    llama, code, expected, logits = exported("llama"), [], [], []
    tokenizer = llama.model.tokenizer
    for given, _, prompt in map(llama.case, CASES):
        tokens, rows = llama.expected(given, prompt)
        saved = json.loads(llama.load(given).files["generation.json"])
        values = chat.in_cpp({name: value for name, value in saved.items() if name in chat.IN_CPP})
        code.append("{ etx::Settings settings; settings.ends = {2};")
        code += [f"settings.{name} = {value};" for name, value in values.items()]
        code.append(f"all.push_back({{settings, {{{str(tokenizer(prompt)['input_ids'])[1:-1]}}}, {len(rows)}}}); }}")
        expected.append(tokens)
        logits.append(rows)
    texts = ", ".join(names.c_string(tokenizer.decode([token])) for token in range(len(tokenizer)))
    (tmp_path / "cases.h").write_text(
        f"const std::vector<std::string> texts = {{{texts}}};\n"
        f"std::vector<Case> cases() {{ std::vector<Case> all; {' '.join(code)} return all; }}\n"
    )
    source, program = Path(__file__).with_name("choose.cpp"), tmp_path / "choose"
    subprocess.run(["g++", "-std=c++17", f"-I{TEMPLATES / 'cpp'}", f"-I{tmp_path}", source, "-o", program], check=True)
    printed = subprocess.run([program], input=torch.cat(logits).numpy().tobytes(), capture_output=True, check=True)
    assert [list(map(int, line.split())) for line in printed.stdout.splitlines()] == expected


def test_the_users_limit_comes_before_the_models(exported):
    generator = exported("llama").generator({"max_new_tokens": 3})
    assert generator.generate(PROMPT, raw=True, max_tokens=9).tokens == exported("llama").plain[:9]
    assert generator.generate(PROMPT, raw=True).stop_reason == "max-tokens"


@pytest.mark.parametrize("given", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_a_temperature_keeps_to_the_models_limits_on_sampling(exported, given):
    generator = exported("llama").generator(given | {"do_sample": True})
    assert generator.generate(PROMPT, raw=True, temperature=50).tokens == exported("llama").plain


@pytest.mark.parametrize(
    "given",
    [
        *({"guidance_scale": 2.0}, {"token_healing": True}, {"penalty_alpha": 0.6}, {"dola_layers": "high"}),
        *({"force_words_ids": [[5]]}, {"watermarking_config": {"bias": 2.0}}, {"sequence_bias": [[[9999], 1.0]]}),
        {"a_later_penalty": 2.0},
    ],
    ids=lambda given: next(iter(given)),
)
def test_what_is_not_applied_is_refused_by_name(exported, monkeypatch, given):
    monkeypatch.setattr(hf.GenerationConfig, "a_later_penalty", None, raising=False)
    (name,) = given
    with pytest.raises(etx.UsageError, match=f"(?s)have {name}, .*-M ignore_settings={name}"):
        exported("llama").load(given)
    generator = exported("llama").generator(given, ignore_settings=name)
    assert generator.generate(PROMPT, raw=True).tokens == exported("llama").plain


def test_what_changes_no_greedy_choice_is_not_refused(exported):
    given = {"guidance_scale": 1.0, "token_healing": False, "use_cache": False, "num_beams": 4, "chat_format": "x"}
    exported("llama").load(given, context := etx.Context())
    assert [("chat_format" in note, "4 beams" in note) for note in context.notes] == [(True, False), (False, True)]


@pytest.mark.parametrize("given", [{"return_timestamps": True}, {"no_speech_threshold": 0.6}])
def test_whispers_own_settings_count(tiny, given):
    model = tiny("whisper")
    path = model.folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | given | {"_from_model_config": False}))
    with pytest.raises(etx.UsageError, match=next(iter(given))):
        load_model("hf", str(model.folder), {"task": model.task}, etx.Context())


def test_a_damaged_file_is_not_passed_over(exported):
    llama = exported("llama")
    (llama.model.folder / "generation_config.json").write_text('{"repetition_penalty": 1.2,}')
    with pytest.raises(etx.UsageError, match="generation_config.json .* is not JSON"):
        load_model("hf", str(llama.model.folder), llama.options, etx.Context())


def test_side_files_in_their_first_form_and_by_hand(exported):
    llama = exported("llama")
    saved = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 0, "min_length": 0, "suppress_tokens": [llama.plain[0]]}

    def generator(**more):
        content = json.dumps(saved | {"special_tokens": {"bos_token": "<s>"}, "max_rewind": 64} | more).encode()
        return llama.with_files({**llama.result.files, "generation.json": content})

    assert generator(mine=1).generate(PROMPT, max_tokens=COUNT).tokens == llama.expected(saved)[0]
    with pytest.raises(etx.UsageError, match="guidance_scale"):
        generator(guidance_scale=2)
