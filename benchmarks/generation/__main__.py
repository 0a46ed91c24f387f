"""A language model in 4 bits against llama.cpp and ONNX Runtime GenAI, and what its export costs."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from fitted import fitted
from tables import export_memory, export_time, speed

if __name__ == "__main__":
    parts = {"export-time": export_time, "speed": speed, "fitted": fitted, "export-memory": export_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--folder", type=Path, help="Keep what is built here, and use what is there.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (place := given.folder or Path(scratch)).mkdir(exist_ok=True)
        for part in [given.only] if given.only else parts:
            parts[part](place)
