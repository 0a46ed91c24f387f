"""What guessed tokens gain in ``etx generate``, on answers that repeat much of the prompt and on those that do not."""

from __future__ import annotations

import statistics

from exports import Model
from measure import print_table

_CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
_TOKENS, _ROUNDS = 128, 3


def compare(model: Model) -> None:
    from executorch.extension.pybindings import portable_lib

    from etx_plugin_hub import Generator
    from etx_plugin_hub.model import BUILTIN

    portable_lib._unsafe_reset_threadpool(1)
    passage = (BUILTIN / "passages.txt").read_text(encoding="utf-8").splitlines()[2]
    prompts = {
        "A question": "Why is the sky blue?",
        "Rewording a passage": f"Correct any mistakes in this text, and give all of it again: {passage}",
        "Changing code": f"Add a docstring and type hints to this function:\n{_CODE}",
    }
    generators, rows = [Generator(model.program("int4.pte"), guess=guess) for guess in (False, True)], []
    for name, prompt in prompts.items():
        runs = [[item.generate(prompt, max_tokens=_TOKENS) for item in generators] for _ in range(_ROUNDS)]
        plain, guessed = (
            statistics.median(run.decode_tokens_per_second for run in side) for side in zip(*runs, strict=True)
        )
        is_same = all(first.tokens == second.tokens for first, second in runs)
        rows.append([name, f"{plain:.0f}", f"{guessed:.0f}", f"{guessed / plain:.2f}", "yes" if is_same else "NO"])
    print_table(["Prompt", "Tokens a second", "With guesses", "Ratio", "Same tokens"], *rows)
