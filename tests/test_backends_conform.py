import pytest

from etx_plugin_devkit import check_conformance


@pytest.mark.parametrize("plugin", ["arm", "xnnpack", "samsung"])
def test_quick_conformance(plugin):
    report = check_conformance(plugin, quick=True)
    assert report.passed, report
    assert sum(case.status in ("delegated", "fell back") for case in report.cases) >= 32
