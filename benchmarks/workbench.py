"""``etx tune`` on MiniLM; and ``etx batch`` with two workers against one.

Name ``tune`` or ``batch`` to run it alone. With REPORT=FILE.html, the first also writes its page.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SENTENCES = Path(__file__).parents[1] / "tests" / "data" / "reviews.txt"
MINILM = ["hf:sentence-transformers/all-MiniLM-L6-v2", "--eval", SENTENCES.name, "--no-cache"]
# 2 dB above int8-dynamic with weights that are only rounded.
FLOOR_DB = 27.2
FLEET = """
recipes = ["xnnpack/fp32", "xnnpack/int8-static", "arm/ethos-u55-int8", "samsung/preview-a8w8"]
models.digits.model = "demo:digits"
"""


def etx(folder: str, *arguments: str) -> tuple[Any, float]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "etx", *arguments, "--json"], cwd=folder, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout), time.perf_counter() - start


def tune(folder: str) -> None:
    shutil.copy(SENTENCES, folder)
    page = ["--report", os.path.abspath(os.environ["REPORT"])] if "REPORT" in os.environ else []
    budget = ["-r", "xnnpack/*", "--min-sqnr", str(FLOOR_DB)]
    tuned, seconds = etx(folder, "tune", *MINILM, *budget, "-o", "tuned.pte", *page)
    in_float, winner = tuned["candidates"][0], next(row for row in tuned["candidates"] if row.get("best"))
    print(f"MiniLM, floor {FLOOR_DB} dB: {seconds:.0f} s")
    print(f"  The winner is {winner['name']}: {winner['bytes']:,} bytes, {winner['sqnr_db']} dB")
    print(f"  {winner['weight_share']:.0%} of its weights are quantized")
    print(f"  It is {in_float['latency_ms'] / winner['latency_ms']:.2f} times as fast as float")
    again, _ = etx(folder, "export", *winner["arguments"], "-o", "again.pte")
    print(f"  Its flags give the same bytes again: {again['sha256'] == winner['sha256']}")


def batch(folder: str) -> None:
    Path(folder, "etx.toml").write_text(FLEET)
    one, two = (etx(folder, "batch", "--force", "-j", jobs)[1] for jobs in "12")
    print(f"Batch of four exports: one worker {one:.0f} s, two {two:.0f} s, {one / two:.2f} times as fast")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("tune", "batch"):
        with tempfile.TemporaryDirectory() as scratch:
            {"tune": tune, "batch": batch}[part](scratch)
