"""Weights that are fitted to text, by etx and by llama.cpp: their KL divergence and speed, and what the fit costs."""

from __future__ import annotations

import functools
import itertools
import json
from pathlib import Path

import engines
import exports
import measure
import peers
from tables import MODEL, RECIPE, ROUNDING_ONLY, ROUNDS, Tools, accuracy, apart, passages, print_table

FLASH = functools.partial(engines.LlamaCpp, flash_attention=True)
TOOLS: Tools = {
    "etx": ("fitted.pte", engines.ExecuTorch),
    "etx, rounding only": ("etx.pte", engines.ExecuTorch),
    "llama.cpp IQ4_NL, importance matrix": (f"{peers.FITTED}.gguf", FLASH),
    "llama.cpp IQ4_NL": ("IQ4_NL.gguf", FLASH),
    "llama.cpp Q4_0": ("Q4_0.gguf", FLASH),
}
SAMPLES = 96


def calibration() -> list[str]:
    from etx_plugin_hub.model import BUILTIN

    lines = (BUILTIN / "calibration" / "passages.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["text"] for line in lines]


def build_peers(folder: Path) -> None:
    import transformers

    peers.build_gguf(MODEL, folder, transformers.AutoTokenizer.from_pretrained(MODEL)(calibration())["input_ids"])


def timings(folder: Path, tokens: list[int]) -> dict[str, dict[str, float]]:
    return measure.speeds({name: make(folder / file, 1) for name, (file, make) in TOOLS.items()}, tokens, 128, ROUNDS)


def fitted(folder: Path) -> None:
    many = folder / "many.jsonl"
    texts = itertools.islice(itertools.cycle(apart(calibration)), 10 * SAMPLES)
    many.write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts), encoding="utf-8")
    for file, label, flags in (
        ("etx.pte", "Rounding only", ROUNDING_ONLY),
        ("fitted.pte", f"The {SAMPLES} built-in passages", ()),
        ("many.pte", f"{10 * SAMPLES} passages", ("--calibrate", str(many), "--max-samples", str(10 * SAMPLES))),
    ):
        if not (folder / file).exists():
            cost = exports.with_etx(MODEL, folder / file, RECIPE, *flags, watch_memory=True)
            print(f"{label}: {cost.seconds:.0f} s and {cost.peak_bytes / 1e9:.2f} GB", flush=True)
    if not (folder / f"{peers.FITTED}.gguf").exists():
        apart(build_peers, folder)
    unseen = apart(passages)
    quality, rates = apart(accuracy, folder, unseen, TOOLS), apart(timings, folder, list(itertools.chain(*unseen)))
    rows = []
    for name, (file, _) in TOOLS.items():
        (kl, agreement), size = quality[name], (folder / file).stat().st_size
        speeds = (f"{rates[name][kind]:.0f}" for kind in ("prefill", "decode"))
        rows.append([name, f"{size / 1e6:.1f}", f"{kl:.3f}", f"{agreement:.0%}", *speeds])
    print_table(["Tool", "Size, MB", "KL", "Top-1", "Prefill", "Decode"], *rows)
