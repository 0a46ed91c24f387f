"""Size and accuracy of pretrained models, each exported and verified by the command line alone."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TEXT = [
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "hf:distilbert/distilgpt2",
]
OTHERS = ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224", "hf:openai/whisper-tiny"]
DYNAMIC = ("--dynamic", "input_ids:1=1..256")


def row(model: str, recipe: str, flags: tuple[str, ...]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = ["export", model, "-r", f"xnnpack/{recipe}", "-o", str(Path(folder, "a.pte")), "--json", *flags]
        done = subprocess.run([sys.executable, "-m", "etx", *command], capture_output=True, text=True)
    name = f"| {model.rpartition('/')[2].removeprefix('timm:')}{', 1 to 256 tokens' * bool(flags)} | {recipe} |"
    if done.returncode:
        return f"{name} FAILED: {' '.join(done.stderr.split())[-400:]}"
    manifest = json.loads(done.stdout)
    checked = manifest["verification"]
    agreement = "" if checked["top1_agreement"] is None else f"{checked['top1_agreement']:.1%}"
    size, partitions = manifest["bytes"] / 1e6, manifest["delegation"]["partitions"]
    return f"{name} {size:.1f} | {checked['sqnr_db']:.1f} | {agreement} | {partitions} |"


def main() -> None:
    """Arguments narrow it to the models whose names hold one of them."""
    jobs = [
        (model, recipe, flags)
        for model in (*OTHERS, *TEXT)
        for flags in ([(), DYNAMIC] if model in TEXT else [()])
        for recipe in ("fp32", "int8-dynamic")
        if any(part in model for part in sys.argv[1:] or [""])
    ]
    print("| Model | Recipe | Size, MB | SQNR, dB | Top-1 agreement | Partitions |\n|---|---|---|---|---|---|")
    failed = False
    with ThreadPoolExecutor(2) as pool:  # Nothing here is timed.
        for line in pool.map(lambda job: row(*job), jobs):
            print(line, flush=True)
            failed |= "FAILED" in line
    sys.exit(failed)


if __name__ == "__main__":
    main()
