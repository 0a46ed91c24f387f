"""These tests fail when ExecuTorch's suite finds its flows in another way. ``test_suite.py`` runs the suite itself."""

import pytest
import torch
from executorch.backends.test.suite import flow, runner

from etx_plugin_devkit.suite import _compat


@pytest.fixture(autouse=True)
def _flows_put_back(monkeypatch):
    monkeypatch.setattr(flow, "all_flows", flow.all_flows)


def test_one_of_the_suites_flows_is_chosen():
    assert [_compat.use_flow("portable")] == list(flow.all_flows())


def test_the_suite_runs_a_case_on_a_recipe(install):
    install(
        "acme",
        """
        @hook
        def get_supported_recipes():
            return [etx.RecipeSpec(name="fp32", summary="Portable kernels")]

        @hook
        def create_recipe():
            return etx.ExportRecipe()
        """,
    )
    name = _compat.use_recipe("acme/fp32")
    summary = runner.run_test(torch.nn.ReLU(), (torch.randn(2),), flow.all_flows()[name], "relu", "relu", 0, None)
    assert summary.result.is_success()
