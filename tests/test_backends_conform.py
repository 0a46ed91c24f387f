import pytest

from etx_plugin_devkit import check_conformance
from etx_plugin_devkit.conformance.cases import CASES

BACKENDS = ["arm", "xnnpack", "samsung", "openvino", "qualcomm", "coreml"]


@pytest.mark.parametrize("plugin", ["arm", "xnnpack", "common"])
def test_the_contract_and_every_fifth_case(plugin):
    cases = list(CASES)[::5]
    report = check_conformance(plugin, quick=True, cases=cases)
    assert report.passed, report
    assert "passes keep the model's results" in [clause.name for clause in report.contract]
    assert sum(case.status in ("delegated", "fell back") for case in report.cases) >= 8 * (plugin in BACKENDS)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [*BACKENDS, "common"])
def test_quick_conformance(plugin):
    report = check_conformance(plugin, quick=True)
    assert report.passed, report
    assert sum(case.status in ("delegated", "fell back") for case in report.cases) >= 32 * (plugin in BACKENDS)
