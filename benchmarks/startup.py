"""``etx recipes`` against ``import torch``, as whole processes."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time

COMMANDS = {"etx recipes": ["-m", "etx", "recipes"], "import torch": ["-c", "import torch"]}


def main() -> None:
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(7):
        for name, arguments in COMMANDS.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - start)
    ours, theirs = (statistics.median(found) for found in times.values())
    print(f"etx recipes {ours:.2f} s, import torch {theirs:.2f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
