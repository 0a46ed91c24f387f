"""Each part of the benchmark, printed as the docs have it."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import engines
import exports
import measure
import peers

MODEL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
RECIPE, LONG = "xnnpack/int4-grouped", engines.CONTEXT - measure.STEPS
ROUNDS = int(os.environ.get("ROUNDS", 12))
# As the peers' weights are. The passes take minutes, and leave the speed as it is.
ROUNDING_ONLY = ("--skip-pass", "common/smooth", "--skip-pass", "common/gptq")
OURS = {
    "etx": ("etx.pte", ()),
    "etx, `tied_bits=4`": ("etx-4.pte", ("-O", "tied_bits=4")),
    "etx, that and no `cached-attention`": (
        "etx-kernel.pte",
        ("-O", "tied_bits=4", "--skip-pass", "xnnpack/cached-attention"),
    ),
}
# Each tool's file, and what loads it for a number of threads.
Tools = dict[str, tuple[str, Callable[..., Any]]]
TOOLS: Tools = {
    **{name: (file, engines.ExecuTorch) for name, (file, _) in OURS.items()},
    **{
        f"llama.cpp {kind}{', flash attention' * flash}": (
            f"{kind}.gguf",
            functools.partial(engines.LlamaCpp, flash_attention=flash),
        )
        for kind in peers.GGUF_TYPES
        for flash in (False, True)
    },
    "ONNX Runtime GenAI": ("genai", engines.GenAI),
}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def load(name: str, folder: Path, threads: int) -> Any:
    return TOOLS[name][1](folder / TOOLS[name][0], threads)


def timings(folder: Path, threads: int, tokens: list[int], lengths: Sequence[int]) -> list[dict[str, dict[str, float]]]:
    loaded = {name: load(name, folder, threads) for name in TOOLS}
    return [measure.speeds(loaded, tokens, length, ROUNDS if length < LONG else 2) for length in lengths]


def memory(name: str, folder: Path, tokens: list[int]) -> int:
    engines.import_all()
    return measure.memory(lambda: load(name, folder, 1), tokens)


def accuracy(folder: Path, texts: list[list[int]], tools: Tools = TOOLS) -> dict[str, tuple[float, float]]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = [model(torch.tensor([text])).logits[0] for text in texts]
    return {name: measure.divergence(make(folder / file, 1), texts, expected) for name, (file, make) in tools.items()}


def passages() -> list[list[int]]:
    import transformers

    from etx_plugin_hub.model import BUILTIN

    lines = (BUILTIN / "passages.txt").read_text(encoding="utf-8").splitlines()
    return transformers.AutoTokenizer.from_pretrained(MODEL)(lines)["input_ids"]


def print_table(*rows: Sequence[str]) -> None:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines), flush=True)


def speed(folder: Path) -> None:
    for name, flags in OURS.values():
        if not (folder / name).exists():
            exports.with_etx(MODEL, folder / name, RECIPE, *ROUNDING_ONLY, *flags)
    for name, build in ((f"{peers.GGUF_TYPES[-1]}.gguf", peers.build_gguf), ("genai", peers.build_genai)):
        if not (folder / name).exists():
            apart(build, MODEL, folder)
    texts = apart(passages)
    tokens = list(itertools.islice(itertools.cycle(itertools.chain(*texts)), engines.CONTEXT))
    short, long = apart(timings, folder, 1, tokens, [128, LONG])
    runs = [short, *apart(timings, folder, 2, tokens, [128]), long]
    rates = {name: [run[name][kind] for run in runs for kind in ("prefill", "decode")] for name in TOOLS}
    best = map(max, *(found for name, found in rates.items() if not name.startswith("etx")))
    print_table(
        ["Tokens a second", "Prefill", "Decode", "2 threads: prefill", "Decode", "Full context: prefill", "Decode"],
        *([name, *(f"{rate:.0f}" for rate in found)] for name, found in rates.items()),
        ["**etx over the best peer**", *(f"**{a / b:.2f}**" for a, b in zip(rates["etx"], best, strict=True))],
    )
    read, quality, rows = apart(measure.bandwidth), apart(accuracy, folder, texts), []
    for name, (file, _) in TOOLS.items():
        size = sum(path.stat().st_size for path in [*(folder / file).glob("model.onnx*")] or [folder / file])
        held, (kl, agreement) = apart(memory, name, folder, tokens[: 128 + measure.STEPS]), quality[name]
        share = size * short[name]["decode"] / read
        rows.append([name, f"{size / 1e6:.1f}", f"{held / 1e6:.0f}", f"{kl:.2f}", f"{agreement:.0%}", f"{share:.0%}"])
    print_table(["Tool", "Size, MB", "Memory, MB", "KL", "Top-1", f"Of {read / 1e9:.1f} GB/s"], *rows)
    print(f"KL is over {sum(map(len, texts))} tokens.")


def export_time(folder: Path) -> None:
    ours = exports.with_etx(MODEL, folder / "etx.pte", RECIPE, *ROUNDING_ONLY).seconds
    theirs = exports.with_executorch(MODEL, folder / "plain.pte").seconds
    print(f"etx, verified: {ours:.0f} s. Plain ExecuTorch: {theirs:.0f} s. Ratio: {ours / theirs:.2f}.", flush=True)


def export_memory(folder: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(LARGER, "model.safetensors"), "pt") as file:
        floats = 4 * sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    rows = []
    for recipe in (RECIPE, "xnnpack/int8-dynamic"):
        peak = exports.with_etx(LARGER, folder / "larger.pte", recipe, *ROUNDING_ONLY, watch_memory=True).peak_bytes
        rows.append([f"`{recipe}`", f"{peak / 1e9:.2f}", f"{peak / floats:.1f}"])
    print_table(["Recipe", "Peak, GB", f"Times its {floats / 1e9:.2f} GB in float32"], *rows)
