import pytest

from etx_plugin_devkit import check_conformance


@pytest.mark.parametrize("plugin", ["arm", "xnnpack", "samsung", "openvino"])
def test_quick_conformance(plugin):
    report = check_conformance(plugin, quick=True)
    assert report.passed, report
    assert sum(case.status in ("delegated", "fell back") for case in report.cases) >= 32


def test_the_shared_passes_conform():
    report = check_conformance("common", quick=True)
    assert report.passed, report
    assert "passes keep the model's results" in [clause.name for clause in report.contract]
