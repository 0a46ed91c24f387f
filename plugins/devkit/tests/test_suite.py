import json

import pytest


@pytest.mark.slow
def test_executorchs_suite_runs_through_a_recipe_and_finds_a_wrong_operator(acme, cli):
    acme("simulator.py", "np.multiply", "np.subtract")
    globs = ("--case", "test_add::*dtype*", "--case", "test_mul::*dtype*")
    outcome = cli("conformance", "acme", "--suite", "executorch", "-r", "fp32", "--json", *globs)
    added, multiplied = json.loads(outcome.out)["tests"]
    assert (outcome.code, added["status"], multiplied["status"]) == (3, "passed", "failed")
    assert "The worst is at" in multiplied["detail"]
