"""Generation against llama.cpp, ONNX Runtime GenAI and CTranslate2, and what its exports cost."""

from __future__ import annotations

import argparse
import functools
import tempfile
from pathlib import Path

import exports
import guessing
import instructions
import pairs
import speed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["export", "speed", "guesses", "arm", "pairs", "export-time"])
    parser.add_argument("--size", choices=exports.SIZES, help="Of SmolLM2. The default is each in turn.")
    parser.add_argument("--folder", type=Path, help="Keep what is built here, and use what is there.")
    parser.add_argument("--qemu", help="A QEMU that gets SME right.")
    given = parser.parse_args()
    for_each_size = {
        "export": exports.costs,
        "speed": speed.compare,
        "guesses": guessing.compare,
        "arm": functools.partial(instructions.compare, qemu=given.qemu),
    }
    with tempfile.TemporaryDirectory() as scratch:
        place = given.folder or Path(scratch)
        for size in [given.size] if given.size else exports.SIZES:
            (place / size).mkdir(parents=True, exist_ok=True)
            for name, part in for_each_size.items():
                if given.only in (None, name):
                    print(f"{name}: SmolLM2-{size}\n", flush=True)
                    part(exports.Model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", place / size))
        for name, other in (("pairs", pairs.compare), ("export-time", exports.against_plain)):
            if given.only in (None, name):
                other(place)
