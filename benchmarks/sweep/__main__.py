"""Export many architectures, beside plain ExecuTorch, and print the table of docs/sweep.md.

Each result is added to a file at once, and a second run does only what that file lacks.
"""

import argparse
import concurrent.futures
import contextlib
import fnmatch
import itertools
import multiprocessing
import os
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "shared"))

import architectures
import table
import trials
from journal import Journal

# The server imports the libraries once, and each architecture gets a fork of it.
_FORKS = multiprocessing.get_context("forkserver")


def run(journal: Journal, architecture: str, columns: Sequence[str]) -> None:
    """The model is built once, for all the columns."""
    receiver, sender = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=trials.report, args=(sender, architecture, columns))
    process.start()
    sender.close()
    left = list(columns)
    with contextlib.suppress(EOFError):
        while left:
            journal.add(receiver.recv())
            del left[0]
    process.join()
    for column in left:
        journal.add(table.Result(architecture, column, "not-built", f"The process ended with {process.exitcode}.", 0))


def choose(journal: Journal) -> list[str]:
    def runs(name: str) -> bool:
        if (name, "eager") not in journal.results:
            run(journal, name, ["eager"])
        return journal.results[name, "eager"].outcome == "passed"

    found = list[str]()
    for library, count in architectures.COUNTS.items():
        found += itertools.islice(filter(runs, (f"{library}:{n}" for n in architectures.candidates(library))), count)
    return sorted(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    columns = ["eager", *table.COLUMNS, *table.ACCELERATORS]
    parser.add_argument("names", nargs="*", help="only these, such as timm:resnet or 'torchvision:*'")
    parser.add_argument("--results", type=Path, default=Path("build/sweep.jsonl"), help="the file to resume from")
    parser.add_argument("--columns", nargs="+", choices=columns, default=table.COLUMNS)
    parser.add_argument("--draw", type=int, help="only the first so many, in the order of the SHA-256 of their names")
    parser.add_argument("--retry", action="store_true", help="run again what etx failed on")
    parser.add_argument("--afresh", action="store_true", help="run again what has a result")
    parser.add_argument("--choose", action="store_true", help=f"first write {architectures.CHOSEN.name} anew")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    # The server may not be given this script's folder, and skips what it cannot import without a word.
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "shared"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["SWEEP_COLUMNS"] = " ".join(options.columns)
    _FORKS.set_forkserver_preload(["preload"])
    journal = Journal(options.results, table.Result)
    if options.choose:
        architectures.CHOSEN.write_text("".join(f"{name}\n" for name in choose(journal)))
    chosen = architectures.chosen()[: options.draw] if options.draw else sorted(architectures.chosen())
    found = (name for glob in options.names or ["*"] for name in fnmatch.filter(chosen, glob) or [glob])
    names = list(dict.fromkeys(found))

    def is_due(name: str, column: str) -> bool:
        old = journal.results.get((name, column))
        return not old or options.afresh or (options.retry and old.outcome != "passed" and column != "plain")

    def complete(name: str) -> None:
        if columns := [column for column in options.columns if is_due(name, column)]:
            run(journal, name, columns)

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(complete, names))
    print(table.markdown([journal.results[name, column] for name in names for column in options.columns]))


if __name__ == "__main__":
    main()
