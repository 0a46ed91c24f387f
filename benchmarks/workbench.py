"""``etx tune`` on MiniLM, 2 dB above plain int8; and ``etx batch`` with two workers against one.

With REPORT=FILE.html, the first also writes its page.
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
    plain, _ = etx(folder, "export", *MINILM, "-r", "xnnpack/int8-dynamic", "-o", "plain.pte")
    floor = plain["verification"]["sqnr_db"] + 2
    recipes = ["-r", "xnnpack/*"]
    page = ["--report", os.path.abspath(os.environ["REPORT"])] if "REPORT" in os.environ else []
    winner, seconds = etx(folder, "tune", *MINILM, *recipes, "--min-sqnr", f"{floor:.2f}", "-o", "tuned.pte", *page)
    print(f"MiniLM, floor {floor:.2f} dB, {seconds:.0f} s; the winner is {winner['recipe']}")
    in_float, mixed, *_ = winner["candidates"]
    for row in (row for row in winner["candidates"] if row["bytes"]):
        print(f"  {row['name']}: {row['sqnr_db']} dB, {row['latency_ms']} ms, {row['weight_share']:.0%} quantized")
    print(f"  Mixed is {in_float['latency_ms'] / mixed['latency_ms']:.2f} times as fast as float")
    again, _ = etx(folder, "export", *mixed["arguments"], "-o", "again.pte")
    print(f"  Its flags give the same bytes again: {again['sha256'] == mixed['sha256']}")


def batch(folder: str) -> None:
    Path(folder, "etx.toml").write_text(FLEET)
    one, two = (etx(folder, "batch", "--force", "-j", jobs)[1] for jobs in "12")
    print(f"Batch of four exports: one worker {one:.0f} s, two {two:.0f} s, {one / two:.2f} times as fast")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("tune", "batch"):
        with tempfile.TemporaryDirectory() as scratch:
            {"tune": tune, "batch": batch}[part](scratch)
