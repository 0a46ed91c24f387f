"""Time each operator as ``xnnpack/fp32`` exports it, beside eager PyTorch on one thread, and print a table."""

import argparse
import fnmatch
import functools
import logging
import statistics
import sys
import warnings
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("shared", "speed")]

import timing
import torch
import trial
from cases import CASES
from executorch.runtime import Runtime

import etx


class Call(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def measure(name: str) -> tuple[str, Any]:
    function, *inputs = CASES[name]
    model = Call(function).eval()
    try:
        result = trial.export(model, tuple(inputs), "xnnpack/fp32", options={"cpu": "host"})
    except etx.EtxError as error:
        return error.code, error.cause
    timing.use_threads(1)
    program = Runtime.get().load_program(result.buffer)
    method = program.load_method("forward")._method
    # Inside a model, an operator's inputs and results are not copied in and out. So that time is taken off.
    calls = [lambda: (method.set_inputs(inputs), method.execute()), lambda: method.set_inputs(inputs)]
    with torch.no_grad():
        whole, copying, eager = map(statistics.median, timing.interleaved([*calls, lambda: model(*inputs)], 0.15))
    return "timed", (
        whole - copying,
        eager,
        [entry["op"].split(".")[1] for entry in result.manifest["delegation"]["fallback"]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, such as cumsum or 'pad*'")
    globs = parser.parse_args().names or ["*"]
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    etx.export(torch.nn.Linear(2, 2).eval(), (torch.randn(1, 2),), "xnnpack/fp32", verify=False)
    print("| Operator | Eager, µs | etx over eager | On portable kernels |\n|---|---|---|---|")
    for name in (name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in globs)):
        outcome, found = trial.isolated(functools.partial(measure, name), 300)
        cells = (
            [f"{found[1] * 1000:.0f}", f"{found[0] / found[1]:.2f}", ", ".join(found[2])] if outcome == "timed" else []
        )
        print(f"| {' | '.join([name, *(cells or ['', outcome, found])])} |", flush=True)


if __name__ == "__main__":
    main()
