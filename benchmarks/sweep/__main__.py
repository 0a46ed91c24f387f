"""Export many architectures, beside plain ExecuTorch, and print the table of docs/sweep.md.

Each result is added to a file at once, and a second run does only what that file lacks.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import json
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import architectures
import psutil
import table
import trials

_MOST_SECONDS = 900


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.results: dict[tuple[str, str], table.Result] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # The last line of a run that was killed.
                result = table.Result(**json.loads(line))
                self.results[result.architecture, result.column] = result

    def result(self, architecture: str, column: str, again: bool = False) -> table.Result:
        if again or (architecture, column) not in self.results:
            start = time.monotonic()
            outcome, message = _isolated(*architecture.split(":"), column)
            result = table.Result(architecture, column, outcome, message, round(time.monotonic() - start, 1))
            with self._lock, self._path.open("a") as file:
                file.write("\n" + json.dumps(dataclasses.asdict(result)))
                self.results[architecture, column] = result
            print(f"{architecture}, {column}: {outcome} in {result.seconds} s", file=sys.stderr, flush=True)
        return self.results[architecture, column]


def _isolated(*arguments: str) -> tuple[str, str]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trials"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=trials.report, args=(sender, *arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(_MOST_SECONDS) else ("hang", f"No result in {_MOST_SECONDS} s.")
    except EOFError:
        process.join(5)
        return "crash", f"The process ended with {process.exitcode}."
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)):
                member.kill()
        process.join()


def chosen(journal: Journal) -> list[str]:
    found = []
    for library, count in architectures.COUNTS.items():
        names = (f"{library}:{name}" for name in architectures.candidates(library))
        running = (name for name in names if journal.result(name, "eager").outcome == "passed")
        found += [name for _, name in zip(range(count), running, strict=False)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, and afresh, such as timm:resnet")
    parser.add_argument("--results", type=Path, default=Path("build/sweep.jsonl"), help="delete it to start again")
    parser.add_argument("--columns", nargs="+", choices=table.COLUMNS, default=table.COLUMNS)
    parser.add_argument("--retry", action="store_true", help="run again what etx failed on")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    journal = Journal(options.results)
    names = options.names or chosen(journal)

    def run(job: Any) -> table.Result:
        failed = job in journal.results and journal.results[job].outcome != "passed" and job[1] != "plain"
        return journal.result(*job, again=bool(options.names) or (options.retry and failed))

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(run, [(name, column) for column in options.columns for name in names]))
    print(table.markdown(results))


if __name__ == "__main__":
    main()
