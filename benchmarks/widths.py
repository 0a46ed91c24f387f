"""Time the sweep's architectures at their real widths in ``xnnpack/fp32``, beside ONNX Runtime and eager PyTorch.

Each result is added to a file at once, and a second run does only what that file lacks.
"""

import argparse
import fnmatch
import functools
import gc
import logging
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).with_name(folder)) for folder in ("shared", "speed", "sweep")]

import architectures
import peers
import timing
import torch
import trial
from executorch.runtime import Runtime
from journal import Journal
from torch.utils._pytree import tree_leaves

import etx

_SECONDS, _MOST_SECONDS = 2, 600


@dataclass(frozen=True)
class Result:
    """``milliseconds`` are those of etx, ONNX Runtime and eager PyTorch. Without them, ``message`` says why."""

    architecture: str
    outcome: str
    message: str = ""
    milliseconds: list[float] = field(default_factory=list)

    @property
    def key(self) -> tuple[str]:
        return (self.architecture,)


def _with_onnxruntime(model: torch.nn.Module, sample: dict[str, Any]) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (), path := Path(folder, "model.onnx"), kwargs=sample, verbose=False)
        return peers.LOADERS[".onnx"](path, 1)([x.numpy() for x in tree_leaves(sample)])


def _with_etx(model: torch.nn.Module, sample: dict[str, Any]) -> Callable[[], Any]:
    buffer = etx.export(model, sample, "xnnpack/fp32", options={"cpu": "host"}, verify=False).buffer
    timing.use_threads(1)
    program, inputs = Runtime.get().load_program(buffer), tree_leaves(sample)
    method = program.load_method("forward")
    return lambda _keep=program: method.execute(inputs)[0]


def _measure(name: str) -> tuple[str, Any]:
    """Return ``timed`` and the milliseconds, or else which step failed and why."""
    torch.set_num_threads(1)  # A fork has no thread pool, and autograd's threads would race to make one.
    step, calls = "not built", []
    try:
        built = architectures.build(*name.split(":"), architectures.REAL)
        sample, wanted = built.evaluation[0], built.outputs[0][0]
        for tool, load in (("ONNX Runtime", _with_onnxruntime), ("etx", _with_etx)):
            step = f"{tool} failed"
            calls.insert(0, load(built.model, sample))
            if not trial.is_close(torch.as_tensor(calls[0]()), wanted):
                return step, "Its first output is not the model's."
    except Exception as error:
        return step, trial.first_line(error)
    with torch.no_grad():
        times = timing.interleaved([*calls, lambda: built.model(**sample)], _SECONDS)
    return "timed", list(map(statistics.median, times))


def _table(results: Sequence[Result]) -> str:
    timed = {result.architecture: result.milliseconds for result in results if result.milliseconds}
    ratios = {name: [own / peer for peer in others] for name, (own, *others) in timed.items()}
    lines = ["| Architecture | etx, ms | Over ONNX Runtime | Over eager |", "|---" * 4 + "|"]
    for name in sorted(timed, key=ratios.__getitem__):
        lines.append(f"| {name} | {timed[name][0]:.1f} | {ratios[name][0]:.2f} | {ratios[name][1]:.2f} |")
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios.values(), strict=True)]
    lines += [f"| Geometric mean of {len(timed)} | | {' | '.join(means)} |", ""]
    for outcome in sorted({result.outcome for result in results} - {"timed"}):
        lines.append(f"- {outcome}: {', '.join(item.architecture for item in results if item.outcome == outcome)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, such as timm:volo or 'torchvision:*'")
    parser.add_argument("--results", type=Path, default=Path("build/widths.jsonl"), help="the file to resume from")
    parser.add_argument("--tuning", action="store_true", help="the third that speed is tuned on, and not the others")
    parser.add_argument("--afresh", action="store_true", help="run again what has a result")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    for load in (_with_onnxruntime, _with_etx):  # Each trial is a fork, which then has little left to import.
        load(torch.nn.Linear(2, 2).eval(), {"input": torch.randn(1, 2)})
    gc.freeze()
    chosen = architectures.chosen()
    names = [name for glob in options.names for name in fnmatch.filter(chosen, glob) or [glob]]
    names = names or [name for number, name in enumerate(chosen) if (number % 3 == 0) == options.tuning]
    journal = Journal(options.results, Result)
    for name in names:
        if options.afresh or (name,) not in journal.results:
            outcome, found = trial.isolated(functools.partial(_measure, name), _MOST_SECONDS)
            journal.add(Result(name, outcome, **{"milliseconds" if outcome == "timed" else "message": found}))
    print(_table([journal.results[name,] for name in names]))


if __name__ == "__main__":
    main()
