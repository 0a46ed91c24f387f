"""The figures of ``etx bench`` for a generating program."""

from __future__ import annotations

import statistics
import time
from typing import Any

import etx
from etx_plugin_hub.generating.generator import Generator

_PROMPT_TOKENS, _STEPS, _FEWEST_RUNS = 128, 32, 3
_OF_THE_PROMPT = ("prompt_tokens", "time_to_first_token_ms", "prefill_tokens_per_second")


def measure(program: etx.Program, seconds: float) -> dict[str, Any] | None:
    """Medians, on a prompt of 128 tokens or one window of audio, and 32 steps, whatever the tokens are."""
    if "tokenizer.json" not in ((program.manifest or {}).get("files") or ()):
        return None
    generator = Generator(program, guess=False)
    runs, deadline = [generator._timed(_PROMPT_TOKENS, _STEPS)], time.perf_counter() + seconds
    while len(runs) <= _FEWEST_RUNS or time.perf_counter() < deadline:
        runs.append(generator._timed(_PROMPT_TOKENS, _STEPS))
    warm = sorted((run for run, _ in runs[1:]), key=lambda run: run.time_to_first_token_ms)
    figures = {name: getattr(warm[len(warm) // 2], name) for name in _OF_THE_PROMPT}  # Of one run, so that they agree.
    decode = statistics.median_low(run.decode_tokens_per_second for run in warm)
    return figures | {"decode_tokens_per_second": decode, "inputs": runs[-1][1]}
