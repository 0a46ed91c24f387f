"""The libraries are found and never fetched, and they stay out of the user's process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import etx
from etx_plugin_qualcomm import sdk
from etx_plugin_qualcomm.native import compiler, simulator

X = (torch.randn(2, 8),)


def export(recipe="fp16", **arguments):
    return etx.export(nn.Linear(8, 8).eval(), X, f"qualcomm/{recipe}", calibration=[X, (X[0] / 2,)], **arguments)


def make_sdk(root, libraries):
    (root / "lib").mkdir(parents=True)
    (root / "lib" / "x86_64-linux-clang").symlink_to(libraries)
    return str(root)


@pytest.fixture(autouse=True)
def _with_the_wheel(monkeypatch):
    monkeypatch.delenv(sdk.ROOT, raising=False)


def test_an_export_leaves_no_trace_in_this_process(capfd):
    variables = dict(os.environ)
    assert etx.Program((result := export("a16w4")).buffer, result.manifest)(*X).shape == (2, 8)
    assert capfd.readouterr() == ("", "")
    assert "libQnnHtp" not in Path("/proc/self/maps").read_text()
    assert torch.backends.mkldnn.enabled
    assert os.environ.keys() & {sdk.ROOT, "LD_LIBRARY_PATH"} == variables.keys() & {"LD_LIBRARY_PATH"}


def test_a_users_sdk_is_taken(tmp_path, monkeypatch):
    found = sdk.find()
    monkeypatch.setenv(sdk.ROOT, make_sdk(tmp_path, found.folder))
    monkeypatch.setattr(sdk, "_WHEEL", "no-such-wheel")
    assert sdk.find() == (tmp_path / "lib" / "x86_64-linux-clang", found.release)
    assert export().manifest["verification"]["status"] == "passed"


@pytest.mark.parametrize(
    ("content", "words"), [(None, "has no libQnnSystem.so"), (b"v2.28.0.241029", "has QNN 2.28.0, and")]
)
def test_an_sdk_that_does_not_fit_is_refused(content, words, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    for name in ("libQnnSystem.so", "libQnnHtp.so") if content else ():
        (tmp_path / "old" / name).write_bytes(content)
    monkeypatch.setenv(sdk.ROOT, make_sdk(tmp_path / "sdk", tmp_path / "old"))
    with pytest.raises(etx.UnavailableError, match=words):
        export()


@pytest.mark.parametrize(
    ("executorch", "wheel", "wanted"),
    [("1.5.1", "2.7.0", "2.5.0"), ("1.6.0", "2.5.0", "2.7.0"), ("1.6.0", "", "2.7.0")],
)
def test_the_remedy_names_the_release_that_fits(executorch, wheel, wanted, monkeypatch):
    monkeypatch.setattr(sdk, "_version", {"executorch": executorch, "onnxruntime-qnn": wheel}.get)
    with pytest.raises(etx.UnavailableError) as caught:
        export()
    assert caught.value.remedy == f'Run: pip install "onnxruntime-qnn=={wanted}"'


def test_another_platform_is_refused(monkeypatch):
    monkeypatch.setattr(sdk.platform, "system", lambda: "Darwin")
    assert "need Linux on x86_64" in sdk.checks()[0].detail


def test_the_check_imports_no_torch():
    code = "import sys, etx_plugin_qualcomm as q; assert q.check_recipe()[0].ok and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("fault", "code"), [("os:abort", "crashed"), ("signal:pause", "timeout")])
def test_a_crash_or_a_hang_is_an_error(fault, code, monkeypatch):
    """The worker calls a function that aborts or never returns, in place of the native one."""
    result, task = export(verify=False), etx.Task
    monkeypatch.setenv(sdk.TIMEOUT, "1" if code == "timeout" else "600")
    monkeypatch.setattr(etx, "Task", lambda _function, _arguments, seconds: task(fault, (), seconds))
    for module in (compiler, simulator):
        monkeypatch.setattr(module, "_STARTUP_SECONDS", 0)
    with pytest.raises(etx.ExportError, match="compiler failed") as compiling:
        export(verify=False)
    with pytest.raises(etx.RunError, match="simulator failed") as running:
        etx.Program(result.buffer, result.manifest)(*X)
    assert (compiling.value.code, running.value.code) == (code, code)
