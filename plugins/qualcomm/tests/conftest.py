import os

import pytest
from executorch.backends.qualcomm.utils import qnn_sdk_setup

from etx_plugin_qualcomm import sdk


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    """No test may reach ExecuTorch's downloader, which many of its functions for Qualcomm call without QNN_SDK_ROOT."""
    monkeypatch.setattr(qnn_sdk_setup, "_install_qnn_sdk", lambda: pytest.fail("ExecuTorch would download an SDK."))


def pytest_runtest_setup(item):
    (check,) = sdk.checks()
    if not check.ok and not os.environ.get("CI"):
        pytest.skip(f"{check.name}: {check.detail}")
