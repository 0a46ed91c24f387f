import os

import pytest

from etx_plugin_qualcomm import sdk


def pytest_runtest_setup(item):
    (check,) = sdk.checks()
    if not check.ok and not os.environ.get("CI"):
        pytest.skip(f"{check.name}: {check.detail}")
