import json

import pytest

from etx_plugin_devkit import check_conformance
from etx_plugin_devkit.conformance import cases

WRONG_PASS = "make_pass(Rule(torch.ops.aten.tanh.default, lambda m: m.add(torch.ops.aten.sin.default, m['self'])))"


def test_there_are_enough_cases_and_each_runs():
    assert len(cases.CASES) >= 40
    for name in cases.CASES:
        model, samples, _ = cases.build(name)
        assert model(*samples[0]) is not None


def test_each_planted_fault_is_caught_by_name(acme, cli):
    acme("tidy.py", "make_pass(rule)", WRONG_PASS)
    acme("simulator.py", "np.multiply", "np.subtract")
    acme("simulator.py", "np.add", "lambda *_: __import__('os').abort()")
    acme("__init__.py", "ETX_API = 1", "import functools\nimport torch\nETX_API = 1")
    acme("__init__.py", "[AcmePartitioner(", "[cached(AcmePartitioner, ")
    acme("__init__.py", "class Options", "cached = functools.cache(lambda make, size: make(size))\n\nclass Options")
    acme("backend.py", "compiled.encode()", '(compiled + " " * next(STAMPS)).encode()')
    acme("backend.py", "class AcmeBackend", 'STAMPS = __import__("itertools").count(0, 1024)\n\nclass AcmeBackend')
    names = ("add", "mul", "tanh", "linear", "exp", "dynamic-batch")
    outcome = cli("conformance", "acme", "-r", "fp32", "--json", *(part for name in names for part in ("--case", name)))
    report = json.loads(outcome.out)
    assert (outcome.code, report["passed"]) == (3, False)
    broken = {clause["name"]: clause["detail"] for clause in report["contract"] if not clause["ok"]}
    assert set(broken) == {
        "torch-free entry module",
        "a fresh recipe on each call",
        "passes keep the model's results",
        "same bytes twice",
    }
    assert "with acme/fp32 gave different bytes" in broken["same bytes twice"]
    assert "acme/tidy changes the result of the case tanh" in broken["passes keep the model's results"]
    assert "partitioners[0]" in broken["a fresh recipe on each call"]
    statuses = {case["case"]: case["status"] for case in report["cases"]}
    assert [statuses[name] for name in names] == ["crashed", "wrong", "wrong", "delegated", "fell back", "refused"]


@pytest.mark.slow
def test_a_crash_or_a_hang_in_lowering_costs_one_case(acme):
    trap = """
        if "aten_mul" in str(edge_program.graph):
            __import__("os").abort()
        if "aten_add_tensor" in str(edge_program.graph):
            __import__("time").sleep(600)
        compiled = """
    acme("backend.py", "\n        compiled = ", trap)
    report = check_conformance("acme", ["fp32"], cases=["add", "mul", "relu"], timeout=20)
    assert [case.status for case in report.cases] == ["crashed", "crashed", "delegated"]
    assert "hung" in report.cases[0].detail
    assert "signal 6" in report.cases[1].detail
    assert all(clause.ok for clause in report.contract)
    assert "| relu | delegated |" in report.to_text(markdown=True)


def test_a_plugin_that_was_set_aside_does_not_conform(acme, cli):
    acme("__init__.py", "ETX_API = 1", "ETX_API = 7")
    outcome = cli("conformance", "acme")
    assert outcome.code == 3
    assert "valid specs: it sets ETX_API = 7" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["acne"], "Did you mean acme?"),
        (["acme", "--recipe", "fp23"], "acme/fp32"),
        (["acme", "--case", "convolution"], "conv2d"),
        (["acme", "--against", "xnnpack"], "does not apply"),
    ],
)
def test_bad_usage(acme, cli, arguments, words):
    cli("conformance", *arguments).assert_error(2, words)
