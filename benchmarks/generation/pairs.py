"""Whisper-tiny and T5-small from their input to their text, beside CTranslate2 in int8."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exports import cost_of
from measure import apart, print_table, timed

_MODELS = {"whisper": ("openai/whisper-tiny", "speech-to-text"), "t5": ("google-t5/t5-small", "text2text-generation")}
_ROUNDS, _MOST_TOKENS = 9, 128


def _convert(name: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(name).convert(str(folder), quantization="int8")


def _whisper(program: Path, folder: Path, threads: int) -> list[Callable[[], int]]:
    import ctranslate2
    import soundfile
    import transformers

    from etx_plugin_hub import Generator
    from etx_plugin_hub.model import BUILTIN

    (waveform, rate), ours = soundfile.read(BUILTIN / "speech-1.flac", dtype="float32"), Generator(program)
    processor = transformers.AutoProcessor.from_pretrained(_MODELS["whisper"][0])
    model = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=threads)

    def theirs() -> int:
        features = processor(waveform, sampling_rate=rate, return_tensors="np").input_features
        encoded = model.encode(ctranslate2.StorageView.from_array(features))
        start = ["<|startoftranscript|>", model.detect_language(encoded)[0][0][0], "<|transcribe|>", "<|notimestamps|>"]
        (result,) = model.generate(encoded, [start], beam_size=1)
        processor.decode(result.sequences_ids[0])
        return len(result.sequences_ids[0]) + 1

    return [lambda: len(ours.transcribe(waveform).tokens), theirs]


def _t5(program: Path, folder: Path, threads: int) -> list[Callable[[], int]]:
    import ctranslate2
    import transformers

    from etx_plugin_hub import Generator
    from etx_plugin_hub.model import BUILTIN

    prompt = f"translate English to German: {(BUILTIN / 'passages.txt').read_text(encoding='utf-8').splitlines()[2]}"
    ours, tokenizer = Generator(program), transformers.AutoTokenizer.from_pretrained(_MODELS["t5"][0])
    model = ctranslate2.Translator(str(folder), compute_type="int8", intra_threads=threads)

    def theirs() -> int:
        given = tokenizer.convert_ids_to_tokens(tokenizer.encode(prompt))
        (result,) = model.translate_batch([given], beam_size=1, max_decoding_length=_MOST_TOKENS)
        tokenizer.convert_tokens_to_string(result.hypotheses[0])
        return len(result.hypotheses[0]) + 1

    return [lambda: len(ours.generate(prompt, max_tokens=_MOST_TOKENS).tokens), theirs]


def _timings(make: Callable[..., Any], program: Path, folder: Path, threads: int) -> list[str]:
    import torch
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    torch.set_num_threads(threads)
    tools = make(program, folder, threads)
    counts = [str(tool()) for tool in tools]
    ours, theirs = map(statistics.median, zip(*([timed(tool) for tool in tools] for _ in range(_ROUNDS)), strict=True))
    return [" and ".join(counts), f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.2f}"]


def compare(folder: Path) -> None:
    rows = []
    for (kind, (name, task)), make in zip(_MODELS.items(), (_whisper, _t5), strict=True):
        program, converted = folder / f"{kind}.pte", folder / f"{kind}-ctranslate2"
        if not program.exists():
            cost_of(
                "-m", "etx", "export", f"hf:{name}", "-M", f"task={task}", "-r", "xnnpack/int8-dynamic", "-o", program
            )
        if not converted.exists():
            apart(_convert, name, converted)
        rows += [[name, str(threads), *apart(_timings, make, program, converted, threads)] for threads in (1, 2)]
    print_table(["Model", "Threads", "Tokens", "etx, ms", "CTranslate2, ms", "etx's speed over it"], *rows)
