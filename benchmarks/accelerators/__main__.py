"""Compare etx with ExecuTorch's own flows for Qualcomm and Core ML, and print the table of docs/accelerators.md.

Each result is added to a file at once, and a second run does only what that file lacks.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "shared"))

from journal import Journal

MODELS = {"resnet18": "ResNet-18", "vit": "ViT-base", "minilm": "MiniLM", "distilbert": "DistilBERT"}
_TOOLS = {"etx": "etx", "recipe": "ExecuTorch's recipe", "quantizer": "`QnnQuantizer`"}
_TITLES = ["Model", "Recipe", "Tool", "SQNR, dB", "Delegated", "Partitions", "Products on the CPU", "Size, MB"]
_TITLES += ["Export, s", "With verification, s"]
_MOST_SECONDS = 3600


@dataclass(frozen=True)
class Result:
    row: str
    executorch: str
    figures: dict[str, Any]

    @property
    def key(self) -> tuple[str, str]:
        return self.row, self.executorch

    @property
    def outcome(self) -> str:
        return self.figures.get("failure", "measured")


def rows() -> Iterator[str]:
    """Yield each row's name, such as ``vit:qualcomm/int8:etx``."""
    for model in MODELS:
        quantized = "qualcomm/int8" if model in ("resnet18", "vit") else "qualcomm/a16w8"
        for recipe in (quantized, "qualcomm/fp16", "coreml/fp16", "coreml/int8", "coreml/int4"):
            # ExecuTorch's only recipe for Qualcomm is in float16.
            yield from (
                f"{model}:{recipe}:{tool}" for tool in ("etx", "quantizer" if recipe == quantized else "recipe")
            )


def measure(row: str) -> dict[str, Any]:
    """Each row has a process of its own, since the vendors' packages keep state and may crash."""
    command = [sys.executable, str(Path(__file__).with_name("trial.py")), row]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_MOST_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return {"failure": f"No result in {_MOST_SECONDS} s"}
    if done.returncode:
        return {"failure": f"The process ended with {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def cells(row: str, result: dict[str, Any]) -> list[str]:
    model, recipe, tool = row.split(":")
    if "failure" in result:
        figures = [f"Fails: {result['failure']}", *[""] * 6]
    else:
        error = f" ± {result['standard_error_db']:.1f}" if "standard_error_db" in result else ""
        mean = f" ({result['mean_db']:.1f})" if "mean_db" in result else ""
        figures = [f"{result['sqnr_db']:.1f}{error}{mean}", f"{result['delegated']:.1%}", str(result["partitions"])]
        figures += [str(result["products_on_cpu"]), f"{result['bytes'] / 1e6:.1f}", f"{result['seconds']:.0f}"]
        figures += [f"{result['verified_seconds']:.0f}" if tool == "etx" else ""]
    return [MODELS[model], f"`{recipe}`", _TOOLS[tool], *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these rows, such as 'vit:*' or '*:coreml/fp16:etx'")
    parser.add_argument("--results", type=Path, default=Path("build/accelerators.jsonl"), help="the file to resume")
    parser.add_argument("--afresh", action="store_true", help="run again what has a result")
    parser.add_argument("--print", action="store_true", help="run nothing, and print the results that there are")
    options, release = parser.parse_args(), version("executorch")
    journal = Journal(options.results, Result)
    print(f"| {' | '.join(_TITLES)} |\n{'|---' * len(_TITLES)}|")
    for row in (row for row in rows() if any(fnmatch.fnmatch(row, glob) for glob in options.names or ["*"])):
        if not options.print and (options.afresh or (row, release) not in journal.results):
            journal.add(Result(row, release, measure(row)))
        if result := journal.results.get((row, release)):
            print(f"| {' | '.join(cells(row, result.figures))} |", flush=True)


if __name__ == "__main__":
    main()
