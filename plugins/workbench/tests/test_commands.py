"""compare, explain and tune on a vendor's recipes. The repository's own tests run them on real backends."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import sync_playwright

from etx_plugin_workbench.reduction.reducing import smallest


def test_compare_and_its_page(toy, cli):
    name = "a&b <i>é.py"
    shutil.copy("models.py", name)
    table = cli("compare", f"{name}:odd_names", "-r", "toy/*", "-r", "acme/x", "--json", "--report", "r/p.html").json
    assert {row["recipe"]: row["status"] for row in table} == {
        "toy/cpu": "passed",
        "toy/npu": "passed",
        "toy/absent": "unavailable",
        "acme/x": "unavailable",
    }
    assert "Toy SDK" in table[2]["reason"]
    assert table[0]["latency_ms"] > 0
    assert (table[1]["latency_ms"], table[1]["partitions"], table[1]["warnings"]) == (None, 1, [])

    if not shutil.which("chromium"):
        pytest.skip("The page is checked in chromium, which is not on PATH.")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(offline=True)
        events = []
        for kind in ("request", "console", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.goto(Path("r/p.html").absolute().as_uri())
        assert [event.url for event in events] == [page.url]
        assert page.inner_text("h1") == f"etx compare {name}:odd_names"
        assert "<img src=x onerror=alert(1)>" in page.text_content("body")
        assert page.locator("img, i, script").count() == 0
        assert page.locator("svg .point").count() == 3
        assert page.locator(".map .delegate").count() == 1


@pytest.mark.parametrize(
    ("model", "operator"), [("sigmoid", "sigmoid"), pytest.param("sine", "sin", marks=pytest.mark.slow)]
)
def test_explain_finds_the_operator_that_is_wrong_or_crashes(toy, cli, model, operator):
    Path("reproducer.pt2").write_text("mine")
    found = cli("explain", f"models.py:{model}", "-r", "toy/npu", "--json").json
    assert Path("reproducer.pt2").read_text() == "mine"
    graph = torch.export.load(found["reproducer"]["path"]).graph
    assert [str(node.target) for node in graph.nodes if node.op == "call_function"] == [f"aten.{operator}.default"]
    assert (found["status"], found["workaround"]) == ("failed", "--keep-on-cpu 3")
    if model == "sigmoid":
        cli(*shlex.split(found["reproducer"]["command"])[1:]).assert_error(3, "lowering fault")


@pytest.mark.parametrize("needed", [{0}, {19}, {9, 10}, {3, 12, 17}])
def test_the_smallest_failing_set(needed):
    assert set(smallest(list(range(20)), needed.issubset)) == needed


def test_tune_says_what_came_nearest(toy, cli):
    Path("out.pte").write_text("old")
    outcome = cli("tune", "models.py:sigmoid", "-r", "toy/cpu", "-o", "out.pte", "--max-size", "1kB", "--json")
    assert outcome.code == 3
    assert "The nearest is toy/cpu" in outcome.err
    assert json.loads(outcome.out)["nearest"]["reason"] == "larger than 1,000 bytes"
    assert Path("out.pte").read_text() == "old"


def test_tune_keeps_to_its_time_limit(toy, cli):
    outcome = cli("tune", "models.py:sigmoid", "-r", "toy/cpu", "-o", "out.pte", "--time-limit", "0.2s")
    assert outcome.code == 3
    assert "time limit" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compare demo:digits -r toi/*", "matches no recipe"),
        ("compare demo:digits -r toy/cpuu", "Did you mean toy/cpu?"),
        ("compare demo:digits -r toy/* -O core=2", "Did you mean cores?"),
        ("compare demo:digits -r toy/* --eval none.npz", "none.npz"),
        ("compare demo:digits -r toy/* --report .", "Cannot write"),
        ("explain demo:digits -r toy/cpu --input 1y2", "not a shape"),
        ("explain demo:digits -r toy/cpu -o models.py", ".pt2"),
        ("tune demo:digits -r toy/cpu -o x.pte --max-size 1,5MB", "not a size"),
        ("tune demo:digits -r toy/cpu -o x.pte --time-limit soon", "not a length of time"),
        ("tune models.py:sine -r toy/cpu -o models.py", "is an input"),
    ],
)
def test_bad_usage_is_refused_before_any_work(toy, cli, arguments, words):
    cli(*arguments.split()).assert_error(2, words)
