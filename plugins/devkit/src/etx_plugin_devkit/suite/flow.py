"""This pytest plugin puts one recipe in place of the suite's flows. The suite has no hook for that."""

from __future__ import annotations

import fnmatch
import functools
import gc
import json
import os
import random
from typing import Any

import pytest

gc.set_threshold(200_000)  # The imports make millions of objects, and no garbage.

from etx_plugin_devkit.suite import _compat  # noqa: E402

_SETTINGS = json.loads(os.environ["ETX_SUITE"])
_FLOW = _compat.use_flow(_SETTINGS["flow"]) if "flow" in _SETTINGS else _compat.use_recipe(_SETTINGS["recipe"])


def _name(node_id: str) -> str:
    """Return a test's name without its flow, so that two flows can be compared."""
    name = node_id.rpartition("/")[2].replace(".py::", "::")
    return functools.reduce(lambda text, part: text.replace(part, ""), (f"[{_FLOW}]", f"{_FLOW}-", f"-{_FLOW}"), name)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def is_wanted(name: str) -> bool:
        if "names" in _SETTINGS:
            return name in _SETTINGS["names"]
        return any(fnmatch.fnmatch(name, glob) for glob in _SETTINGS["globs"] or ["*"])

    items[:] = [item for item in items if "test_runner" in item.fixturenames and is_wanted(_name(item.nodeid))]  # type: ignore[attr-defined]


def pytest_runtest_setup() -> None:
    import torch

    # The suite draws its inputs at random, and both flows should get the same.
    random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Any:
    report = yield
    if call.excinfo is not None:
        report.cause = " ".join(str(call.excinfo.value.__cause__ or call.excinfo.value).split())[:400]
    return report


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        detail = getattr(report, "cause", "" if report.passed else "The process crashed or hung.")
        with open(_SETTINGS["results"], "a") as file:
            print(json.dumps([_name(report.nodeid), report.outcome, detail]), file=file)
