"""Start pytest on the suite, and read its results."""

from __future__ import annotations

import collections
import dataclasses
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import etx
from etx_plugin_devkit import installed
from etx_plugin_devkit.conformance.report import table
from etx_plugin_devkit.logs import last_words


@dataclass(frozen=True)
class Test:
    """A test's ``status`` is passed, failed or skipped.

    ``baseline`` is its status on ExecuTorch's flow, if that ran.
    """

    name: str
    status: str
    detail: str = ""
    baseline: str | None = None


@dataclass(frozen=True)
class SuiteReport:
    recipe: str
    against: str | None
    tests: list[Test]

    @property
    def passed(self) -> bool:
        return not any(test.baseline == "passed" if self.against else test.status == "failed" for test in self.tests)

    def to_json(self) -> dict[str, Any]:
        return {"passed": self.passed} | dataclasses.asdict(self)

    def to_text(self, markdown: bool) -> str:
        counts = collections.Counter(test.status for test in self.tests)
        rows = [
            [test.name, test.status, *([test.baseline or "-"] if self.against else []), test.detail[:150]]
            for test in self.tests
            if test.status == "failed" or test.baseline == "passed"
        ]
        head = ["Test", self.recipe, *([self.against] if self.against else []), "Cause"]
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        verdict = f" Each test that passes on {self.against} passes." if self.against and self.passed else ""
        return f"{table(head, rows, markdown)}\n\n{self.recipe}: {totals}, of {len(self.tests)}.{verdict}".lstrip()


def run_suite(
    plugin: str, recipes: Sequence[str], globs: Sequence[str], against: str | None, timeout: float
) -> SuiteReport:
    prefix = installed.plugin(plugin)["name"]
    chosen = [recipe["name"] for recipe in installed.chosen(prefix, installed.listing("recipes"), recipes)]
    if len(chosen) != 1:
        raise etx.UsageError("ExecuTorch's suite runs on one recipe.", f"Give --recipe, one of: {', '.join(chosen)}.")
    tests = _pytest({"recipe": chosen[0], "globs": list(globs)}, timeout)
    if against and (others := [test.name for test in tests if test.status != "passed"]):
        theirs = {test.name: test.status for test in _pytest({"flow": against, "names": others}, timeout)}
        tests = [dataclasses.replace(test, baseline=theirs.get(test.name)) for test in tests]
    return SuiteReport(chosen[0], against, tests)


def _pytest(settings: dict[str, Any], timeout: float) -> list[Test]:
    with tempfile.TemporaryDirectory(prefix="etx-suite-") as folder:
        suite = importlib.metadata.distribution("executorch").locate_file("executorch/backends/test/suite")
        results = Path(folder) / "results.jsonl"
        (Path(folder) / "pytest.ini").write_text("[pytest]\n")  # Keeps the settings of the user's project out.
        variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        variables |= {"ETX_SUITE": json.dumps(settings | {"results": str(results)}), "OMP_NUM_THREADS": "1"}
        arguments = [
            "-c",
            "pytest.ini",
            "-p",
            f"{__package__}.flow",
            "-p",
            "no:cacheprovider",
            "-p",
            "no:logging",
            "-q",
        ]
        # In workers, so that a crash costs one test. A hung one is killed, since native code ignores signals.
        arguments += ["-n", "auto", "--maxprocesses=4", "--max-worker-restart=500", "--tb=line", "-W", "ignore"]
        arguments += [f"--timeout={timeout}", "--timeout-method=thread"]
        arguments += [f"--rootdir={suite}", f"--confcutdir={suite}", f"{suite}/operators"]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *arguments], cwd=folder, env=variables, capture_output=True, text=True
        )
        if done.returncode == 5:
            raise etx.UsageError("No test of ExecuTorch's suite matches.", "Give a glob such as '*relu*'.")
        if done.returncode not in (0, 1) or not results.exists():
            raise etx.ExportError(
                f"ExecuTorch's suite did not run: {last_words(done)}", "Correct that, and run it again."
            )
        tests = [Test(*json.loads(line)) for line in results.read_text().splitlines()]
    return sorted({test.name: test for test in tests}.values(), key=lambda test: test.name)
