"""The figures of ``etx bench`` for a generating program."""

from __future__ import annotations

import statistics
import time
from typing import Any

import etx
from etx_plugin_hub.generating.generator import Generator

_PROMPT_TOKENS, _STEPS, _FEWEST_RUNS = 128, 32, 3
_FIGURES = ("prompt_tokens", "time_to_first_token_ms", "prefill_tokens_per_second", "decode_tokens_per_second")


def measure(program: etx.Program, seconds: float) -> dict[str, Any] | None:
    """Medians, on a prompt of 128 tokens or one window of audio, and 32 steps, whatever the tokens are."""
    if "tokenizer.json" not in ((program.manifest or {}).get("files") or ()):
        return None
    generator = Generator(program)
    runs, deadline = [generator._timed(_PROMPT_TOKENS, _STEPS)], time.perf_counter() + seconds
    while len(runs) <= _FEWEST_RUNS or time.perf_counter() < deadline:
        runs.append(generator._timed(_PROMPT_TOKENS, _STEPS))
    figures = {name: statistics.median_low(getattr(run, name) for run, _ in runs[1:]) for name in _FIGURES}
    return figures | {"inputs": runs[-1][1]}
