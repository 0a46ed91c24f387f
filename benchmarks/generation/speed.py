"""A language model's speed, size, memory and KL divergence in each tool."""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import engines
import measure
import peers
from exports import Model
from measure import apart, print_table

_LONG, _ROUNDS = engines.CONTEXT - measure.STEPS, int(os.environ.get("ROUNDS", 12))
_OURS = "etx `int4`"
# Each tool's file, and what loads it for a number of threads.
_TOOLS: dict[str, tuple[str, Callable[..., Any]]] = {
    _OURS: ("int4.pte", engines.ExecuTorch),
    "etx `int4-grouped`, rounding only": ("grouped.pte", engines.ExecuTorch),
    **{
        f"llama.cpp {kind}{', flash attention' * flash}": (
            f"{kind}.gguf",
            functools.partial(engines.LlamaCpp, flash_attention=flash),
        )
        for kind in (peers.FASTEST, peers.FITTED)
        for flash in (False, True)
    },
    "ONNX Runtime GenAI": ("genai", engines.GenAI),
}
_TOPICS, _TOPIC_TOKENS = ("assignment", "class", "exceptions", "import", "with"), 200


def _load(name: str, folder: Path, threads: int) -> Any:
    return _TOOLS[name][1](folder / _TOOLS[name][0], threads)


def _timings(folder: Path, threads: int, tokens: list[int], lengths: Sequence[int]) -> list[Any]:
    loaded = {name: _load(name, folder, threads) for name in _TOOLS}
    return [measure.speeds(loaded, tokens, length, _ROUNDS if length < _LONG else 1) for length in lengths]


def _memory(name: str, folder: Path, tokens: list[int]) -> int:
    engines.import_all()
    return measure.memory(lambda: _load(name, folder, 1), tokens)


def _divergences(model: Model, kinds: list[list[list[int]]]) -> dict[str, list[float]]:
    """For each file, the KL divergence on each kind of text."""
    import torch
    import transformers

    floats = transformers.AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32)
    with torch.no_grad():
        pairs = [(texts, [floats(torch.tensor([text])).logits[0] for text in texts]) for texts in kinds]
    files = {file: _load(name, model.folder, 1) for file, name in _by_file().items()}
    return {file: [measure.divergence(engine, *pair)[0] for pair in pairs] for file, engine in files.items()}


def _by_file() -> dict[str, str]:
    """One tool for each file. Flash attention changes neither its size nor, much, its accuracy."""
    return {file: name for name, (file, _) in _TOOLS.items()}


def _texts(model: Model) -> list[list[list[int]]]:
    """The passages that both tools are fitted to, then other passages, and then parts of Python's manual."""
    import transformers

    from etx_plugin_hub.model import BUILTIN

    lines = (BUILTIN / "calibration" / "passages.jsonl").read_text(encoding="utf-8").splitlines()
    passages = (BUILTIN / "passages.txt").read_text(encoding="utf-8").splitlines()
    manual = [" ".join(topics[name].split()[20:400]) for name in _TOPICS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name)
    fitted, other, technical = (
        tokenizer(x)["input_ids"] for x in ([json.loads(x)["text"] for x in lines], passages, manual)
    )
    return [fitted, other, [text[:_TOPIC_TOKENS] for text in technical]]


def compare(model: Model) -> None:
    folder, (calibration, *unseen) = model.folder, apart(_texts, model)
    for file in (file for file in _by_file() if file.endswith(".pte")):
        model.program(file)
    if not (folder / f"{peers.FITTED}.gguf").exists():
        apart(peers.build_gguf, model.name, folder, calibration)
    if not (folder / "genai").exists():
        apart(peers.build_genai, model.name, folder)
    tokens = list(itertools.islice(itertools.cycle(itertools.chain(*unseen[0])), engines.CONTEXT))
    short, long = apart(_timings, folder, 1, tokens, [128, _LONG])
    runs = [short, *apart(_timings, folder, 2, tokens, [128]), long]
    rates = {name: [run[name][kind] for run in runs for kind in ("prefill", "decode")] for name in _TOOLS}
    best = map(max, *(found for name, found in rates.items() if not name.startswith("etx")))
    print_table(
        ["Tokens a second", "Prompt", "Decode", "2 threads: prompt", "Decode", "Full context: prompt", "Decode"],
        *([name, *(f"{rate:.0f}" for rate in found)] for name, found in rates.items()),
        ["**`int4` over the best peer**", *(f"**{a / b:.2f}**" for a, b in zip(rates[_OURS], best, strict=True))],
    )
    read, quality, rows = apart(measure.bandwidth), apart(_divergences, model, unseen), []
    for file, name in _by_file().items():
        size = sum(path.stat().st_size for path in [*(folder / file).glob("model.onnx*")] or [folder / file])
        held = apart(_memory, name, folder, tokens[: 128 + measure.STEPS])
        share = (size - _unread(folder / file)) * short[name]["decode"] / read
        figures = (f"{kl:.3f}" for kl in quality[file])
        rows.append(
            [name.removesuffix(", flash attention"), f"{size / 1e6:.1f}", f"{held / 1e6:.0f}", *figures, f"{share:.0%}"]
        )
    print_table(["Tool", "Size, MB", "Memory, MB", "KL, passages", "KL, manual", f"Of {read / 1e9:.1f} GB/s"], *rows)
    print(f"KL is over {' and '.join(str(sum(map(len, texts))) for texts in unseen)} tokens.\n", flush=True)


def _unread(path: Path) -> int:
    """The bytes of a file that a step does not read: the second half of a shortlist's weights."""
    if path.name != _TOOLS[_OURS][0]:
        return 0
    vocabulary = json.loads(Path(f"{path}.json").read_text())["constant_methods"]["get_vocab_size"]
    config = json.loads((path.parent / "genai" / "genai_config.json").read_text())
    return vocabulary * config["model"]["decoder"]["hidden_size"] // 2
