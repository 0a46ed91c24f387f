"""Speed, memory and KL divergence of loaded engines."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil

STEPS = 32
# The machine's speed drifts within a second, so the engines take turns of this many steps.
_TURN = 4


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(*rows: Sequence[str]) -> None:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines), flush=True)


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def speeds(engines: Mapping[str, Any], tokens: Sequence[int], length: int, rounds: int) -> dict[str, dict[str, float]]:
    """Tokens a second, for a prompt of ``length`` and the steps after it: the median of each turn's rate."""
    rates = {name: {"prefill": list[float](), "decode": list[float]()} for name in engines}
    for number in range(rounds + 1):
        names = [*list(engines)[number % len(engines) :], *list(engines)[: number % len(engines)]]
        for name in names:
            rates[name]["prefill"] += [length / timed(engines[name].start, tokens[:length])] * bool(number)
        for first in range(length, length + STEPS, _TURN):
            for name in names:
                # A turn's first step also fills the processor's caches, and wakes the engine's threads.
                _, *times = (timed(engines[name].step, token) for token in tokens[first : first + _TURN])
                rates[name]["decode"] += [len(times) / sum(times)] * bool(number)
    return {name: {kind: statistics.median(found) for kind, found in kinds.items()} for name, kinds in rates.items()}


def bandwidth() -> float:
    """Bytes a second that one thread reads from an array that no cache holds, by the faster of two loops."""
    values = np.ones(2**27, dtype=np.float32)
    return values.nbytes / min(timed(loop) for loop in (values.max, lambda: values @ values) * 8)


def memory(load: Callable[[], Any], tokens: Sequence[int]) -> int:
    """What loading, a prompt and the steps add to this process, whose libraries are imported."""
    before, engine = psutil.Process().memory_info().rss, load()
    engine.start(tokens[:-STEPS])
    for token in tokens[-STEPS:]:
        engine.step(token)
    return psutil.Process().memory_info().rss - before


def divergence(engine: Any, texts: Sequence[Sequence[int]], expected: Sequence[Any]) -> tuple[float, float]:
    """KL divergence a token and top-1 agreement, with the float model's logits after each token of each text."""
    import torch

    logits = []
    for text in texts:
        logits += [engine.start(text[:1]).copy(), *(engine.step(token).copy() for token in text[1:])]
    found, wanted = (rows.double().log_softmax(-1) for rows in (torch.tensor(np.stack(logits)), torch.cat([*expected])))
    kl = (wanted.exp() * (wanted - found)).sum(-1).mean()
    return float(kl), float((wanted.argmax(-1) == found.argmax(-1)).double().mean())
