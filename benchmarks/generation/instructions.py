"""The instructions of a step and of a prompt as Arm code, in ``xnnpack/int4`` and in ``xnnpack/int4-grouped``."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from exports import Model
from measure import print_table

_PROMPT = 128


def compare(model: Model, qemu: str | None) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "speed"))
    import counting

    counter, rows = counting.Counter(Path(), model.folder.parent, qemu), []
    tokens = np.arange(1000, 1000 + _PROMPT)[None]
    # A step keeps its products, since the time of finding its best tokens depends on their values.
    calls = {"step": ((tokens[:, :1], np.array([_PROMPT])), True), "prompt": ((tokens, np.array([0])), False)}
    for core in ("cortex-a76", "armv9"):
        for name, (inputs, exact) in calls.items():
            files = (model.program(file) for file in ("int4.pte", "grouped.pte"))
            ours, grouped = (counter.count(file, inputs, core, exact) for file in files)
            rows.append([f"{core}, {name}", f"{ours / 1e6:.1f}", f"{grouped / 1e6:.1f}", f"{ours / grouped:.2f}"])
    print_table(["Millions of instructions", "`int4`", "`int4-grouped`", "Ratio"], *rows)
