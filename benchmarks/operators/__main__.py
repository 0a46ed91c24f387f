"""Export the operators of PyTorch's database, judge the programs, and print the tables of docs/operators.md.

Each result is added to a file at once, and a second run does only what that file lacks. The exit status is 1 if a
program of etx passed and was wrong, or if an export crashed or hung.
"""

import argparse
import concurrent.futures
import fnmatch
import gc
import logging
import multiprocessing
import os
import random
import sys
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "shared"))

import database
import table
import torch
import trials
from journal import Journal

import etx


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, such as cumsum or 'fft.*'")
    parser.add_argument("--results", type=Path, default=Path("build/operators.jsonl"), help="the file to resume from")
    parser.add_argument("--columns", nargs="+", choices=table.TITLES, default=["xnnpack", "plain"])
    parser.add_argument("--draw", type=int, help="only so many pairs of an operator and a type, drawn by the seed")
    parser.add_argument("--seed", type=int, default=0, help="for the draw, the choice of samples, and their values")
    parser.add_argument("--retry", action="store_true", help="run again what etx did not get right")
    parser.add_argument("--afresh", action="store_true", help="run again what has a result")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def _import_everything(columns: list[str]) -> None:
    """Tiny exports import nearly all that any trial needs, and each trial is a fork of this process."""
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    for recipe in filter(None, map(trials.RECIPES.get, columns)):
        etx.export(torch.nn.Linear(2, 2).eval(), (torch.randn(1, 2),), recipe, verify=False)
    gc.freeze()


def main() -> int:
    options = _arguments()
    cases = [case for case in database.cases() if any(fnmatch.fnmatch(case[0], g) for g in options.names or ["*"])]
    if not cases:
        sys.exit(f"No operator that is tried has the name {' or '.join(options.names)}.")
    if options.draw:
        cases = sorted(random.Random(options.seed).sample(cases, min(options.draw, len(cases))))
    journal, keys = Journal(options.results, table.Result), [(*c, column) for column in options.columns for c in cases]

    def is_due(key: tuple[str, str, str]) -> bool:
        old = journal.results.get(key)
        return not old or options.afresh or (options.retry and old.outcome != table.RIGHT and old.column != "plain")

    if due := list(filter(is_due, keys)):
        _import_everything(options.columns)
        with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
            for done in concurrent.futures.as_completed([pool.submit(trials.run, *key, options.seed) for key in due]):
                journal.add(done.result())
    results = [journal.results[key] for key in keys]
    print(table.totals(results), table.operators(results), sep="\n\n")
    faults = [result for result in results if result.outcome in table.FAULTS and result.column != "plain"]
    for result in faults:
        print(f"{', '.join(result.key)}: {result.outcome}. {result.message}", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
