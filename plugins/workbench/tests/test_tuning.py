"""Which recipes tune searches, with workers that answer from a table. The repository's tests use real ones."""

import json
from pathlib import Path

import pytest

from etx_plugin_workbench import rows
from etx_plugin_workbench.tune import _metric_budgets
from etx_plugin_workbench.tuning.budget import Budget
from etx_plugin_workbench.tuning.ladder import first_that
from etx_plugin_workbench.tuning.outlook import least_price, why_it_loses
from etx_plugin_workbench.tuning.trials import Trials

FLOAT = {"quantized": 0, "quantizable": 0, "weight_bytes": 400}


def cost(quantized, weight_bytes=100):
    return {"quantized": quantized, "quantizable": 100, "weight_bytes": weight_bytes}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the recipes that were lowered, and each one's status."""

    def run(costs, budget=Budget(min_sqnr=20), *, failing=(), at_best=None, latencies=None):  # noqa: B008
        lowered = []

        def answer(kind, name, arguments):
            if kind == "survey":
                return {"likely": costs[name], "at_best": (at_best or {}).get(name, costs[name]), "unfitted": None}
            if reason := why_it_loses(costs[name], json.loads(Path(arguments["rivals"]).read_text()), budget):
                return {"status": "dropped", "reason": reason, "cost": costs[name]}
            lowered.append(name)
            if name in failing:
                return {"status": "failed", "reason": "It crashed."}
            size, latency = costs[name]["weight_bytes"], (latencies or {}).get(name, 1)
            figures = {"bytes": size, "sqnr_db": 30, "latency_ms": latency, "float_share": 0}
            return {"status": "passed", "cost": costs[name], **figures}

        class Pool:
            def run(self, tasks, title, until):
                for index, task in enumerate(tasks):
                    yield index, answer(task.name, task.arguments["arguments"][2], task.arguments)

        monkeypatch.setattr(rows, "add_latencies", list)
        trials = Trials(tmp_path, budget, Pool(), 1e6)
        trials.run({name: ["model", "-r", name] for name in costs})
        return lowered, [row["status"] for row in trials.table]

    return run


def test_what_needs_much_float_is_dropped_but_not_a_float_recipe_or_another_backends(run):
    lowered, statuses = run({"a/int4": cost(30), "a/int8": cost(95), "a/fp32": FLOAT, "b/int8": cost(10)})
    assert lowered == ["a/fp32", "a/int8", "b/int8"]
    assert statuses == ["dropped", "passed", "passed", "passed"]


@pytest.mark.parametrize("at_best", [None, {"a/int4": cost(90)}], ids=["by the survey", "by its search"])
def test_a_dropped_recipe_returns_if_the_favourite_fails(run, at_best):
    costs = {"a/int4": cost(30), "a/int8": cost(95)}
    assert run(costs, at_best=at_best) == (["a/int8"], ["dropped", "passed"])
    assert run(costs, at_best=at_best, failing=["a/int8"]) == (["a/int8", "a/int4"], ["passed", "failed"])


def test_a_favourite_that_is_slower_than_float_drops_only_those_far_behind(run):
    costs = {"a/fp32": FLOAT, "a/dynamic": cost(100), "a/static": cost(60), "a/int4": cost(30)}
    assert run(costs)[0] == ["a/fp32", "a/dynamic"]
    assert run(costs, latencies={"a/dynamic": 2})[0] == ["a/fp32", "a/dynamic", "a/static"]


@pytest.mark.parametrize("budget", [Budget(goal="size"), Budget(max_size=60)], ids=["goal", "limit"])
def test_what_is_too_large_is_dropped(run, budget):
    assert run({"a/fp32": FLOAT, "a/int8": cost(100), "a/int4": cost(100, 50)}, budget)[0] == ["a/int4"]


def test_nothing_is_dropped_while_nothing_fits(run):
    assert run({"a/fp32": FLOAT, "a/int8": cost(100)}, Budget(max_size=60))[1] == ["missed", "missed"]


def test_the_least_price_buys_the_best_value_first():
    assert least_price([10, 1, 0], [4, 4, 1], allowed=3) == 1 + 10 / 4
    assert least_price([10, 1], [4, 4], allowed=9) == 0


def test_the_first_count_is_found_from_any_guess():
    for first in range(1, 14):
        for guess in range(2, 12):
            assert first_that(first.__le__, range(2, 12), guess) == min(max(first, 2), 11)


def test_a_budget_of_a_metric_is_judged_by_the_search():
    given = {"metrics": ("m.py:Mine",), "max_drop": ("Mine=1", "Accuracy = 0.01", "n.py:other=2")}
    budgets, flags = _metric_budgets(given)
    assert budgets == {"Mine": 1, "accuracy": 0.01, "other": 2}
    assert flags == {"metrics": ["m.py:Mine", "Accuracy", "n.py:other"], "max_drop": ()}
    budget = Budget(max_drop={"accuracy": 0.01})
    assert not budget.misses({"status": "passed", "metrics": {"accuracy": {"drop": 0.98 - 0.97}}})
    assert budget.misses({"status": "passed", "metrics": {"accuracy": {"drop": 0.02}}})
    assert budget.misses({"status": "passed"})
