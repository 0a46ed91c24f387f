"""The scaffold's C++ delegate is compiled as pip would compile it, and etx runs that very library."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import etx
from etx_plugin_devkit import scaffold

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")


@pytest.fixture(autouse=True)
def _needs_a_compiler():
    if (missing := [name for name in ("g++", "cmake", "make") if not shutil.which(name)]) and not os.environ.get("CI"):
        pytest.skip(f"needs {' and '.join(missing)}")


def configure(folder, *flags, **variables):
    command = ["cmake", "-S", folder, "-B", folder / "build", f"-DPython_EXECUTABLE={sys.executable}", *flags]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def build(folder):
    configured = configure(folder, f"-DCMAKE_INSTALL_PREFIX={folder / 'src'}", CXXFLAGS="-Wall -Wextra -Werror")
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", folder / "build", "--target", "install"], check=True)


@pytest.fixture
def plugin(tmp_path, add_scaffold):
    """Its name has a hyphen and is a keyword of C++, and its path has a space."""
    yield add_scaffold("int-8", tmp_path / "my plugins", "cpp")
    for name in [name for name in sys.modules if name.startswith("etx_plugin_int_8")]:
        del sys.modules[name]


def test_etx_runs_the_delegate_and_never_an_old_one(plugin, cli):
    export = ["export", "demo:digits", "-r", "int-8/int8", "--max-samples", 8, "-o", "d.pte", "--json"]
    cli(*export).assert_error(4, "has not been compiled", "pip install")
    build(plugin)
    manifest = cli(*export).json
    assert (manifest["backends"], manifest["operators"]) == (["Int8Backend"], [])
    assert (manifest["verification"]["status"], manifest["verification"]["runner"]) == ("passed", "executorch")
    assert cli("verify", "d.pte", "demo:digits", "--max-samples", 8, "--json").json["status"] == "passed"
    assert cli("bench", "d.pte", "--seconds", 0, "--json").json["breakdown"][0]["kind"] == "partition"
    one = torch.zeros(1, 1, 8, 8)
    one[..., 3:5] = 1
    np.savez("in.npz", x=one)
    assert cli("run", "d.pte", "--inputs", "in.npz", "-o", "out.npz").code == 0
    assert_close(etx.load("d.pte")(one).numpy(), np.load("out.npz")["output"])
    assert np.load("out.npz")["output"].argmax() == 1

    # Only int8 layers take this line.
    kernels = plugin / "src/etx_plugin_int_8/delegate/kernels.cpp"
    kernels.write_text(kernels.read_text().replace("integers_ +=", "integers_ -="))
    cli(*export).assert_error(4, "C++ has changed", "pip install")
    cli("run", "d.pte", "--inputs", "in.npz", "-o", "out.npz").assert_error(4, "C++ has changed")
    shutil.rmtree(plugin / "src/etx_plugin_int_8/lib")  # This process has the old library mapped.
    build(plugin)
    cli(*export).assert_error(3, "Verification failed")
    cli("verify", "d.pte", "demo:digits", "--max-samples", 8).assert_error(3)

    record = plugin / "src/etx_plugin_int_8/lib/built-from.txt"
    record.write_text("\n".join(["1.0.0", *record.read_text().splitlines()[1:]]))
    cli(*export).assert_error(4, "compiled for ExecuTorch 1.0.0")


def test_a_missing_compiler_and_a_missing_executorch_are_named(tmp_path):
    folder = scaffold.write("acme", tmp_path / "first", "cpp")
    assert "needs a C++17 compiler" in configure(folder, CXX=str(tmp_path / "absent")).stderr
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    folder = scaffold.write("acme", tmp_path / "second", "cpp")
    refused = configure(folder, f"-DPython_EXECUTABLE={tmp_path / 'empty/bin/python'}")
    assert "cannot see an installed ExecuTorch" in refused.stderr
