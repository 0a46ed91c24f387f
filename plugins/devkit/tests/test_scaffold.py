import ast
import tomllib
from pathlib import Path

import pytest


@pytest.mark.parametrize("runtime", ["python", "cpp"])
def test_a_name_with_a_hyphen_gives_valid_python_and_toml(cli, runtime):
    printed = cli("new-plugin", "acme-npu2", "--dir", "my plugins", "--runtime", runtime).out
    assert "pip install -e './my plugins/" in printed
    folder = Path("my plugins/etx-plugin-acme-npu2")
    assert "class AcmeNpu2Backend" in (folder / "src/etx_plugin_acme_npu2/backend.py").read_text()
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["etx"] == {"acme-npu2": "etx_plugin_acme_npu2"}
    assert (folder / "CMakeLists.txt").exists() == (runtime == "cpp")
    assert len([ast.parse(path.read_text()) for path in folder.rglob("*.py")]) == 9


@pytest.mark.parametrize(
    "name",
    ["Acme", "2fast", "a_b", "a/b", "../x", "a--b", "", "café", "etx-plugin-acme", 'a"b', "a${b}", "a{{b}}", "a\n"],
)
def test_a_bad_name_is_refused(cli, name):
    cli("new-plugin", name, "--runtime", "cpp").assert_error(2, "acme")
    assert not list(Path().iterdir())


def test_a_bad_runtime_is_refused(cli):
    cli("new-plugin", "acme", "--runtime", "c++").assert_error(2, "--runtime", "'python', 'cpp'")
    assert not list(Path().iterdir())


def test_a_taken_name_is_refused(cli, install):
    install("acme", "", distribution="acme-tools")
    cli("new-plugin", "acme").assert_error(2, "taken, by acme-tools")
    cli("new-plugin", "arm").assert_error(2, "taken")
    cli("new-plugin", "qnn").assert_error(2, "taken, by ExecuTorch's QnnBackend")


def test_nothing_is_overwritten(cli):
    assert cli("new-plugin", "acme").code == 0
    Path("etx-plugin-acme/README.md").write_text("mine")
    cli("new-plugin", "acme").assert_error(2, "exists already")
    assert Path("etx-plugin-acme/README.md").read_text() == "mine"
