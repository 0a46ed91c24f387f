import ast
from pathlib import Path

import pytest


def test_a_name_with_a_hyphen_gives_valid_python(cli):
    assert "pip install -e 'my plugins/" in cli("new-plugin", "acme-npu2", "--dir", "my plugins").out.replace("./", "")
    folder = Path("my plugins/etx-plugin-acme-npu2")
    assert "class AcmeNpu2Backend" in (folder / "src/etx_plugin_acme_npu2/backend.py").read_text()
    assert 'acme-npu2 = "etx_plugin_acme_npu2"' in (folder / "pyproject.toml").read_text()
    assert len([ast.parse(path.read_text()) for path in folder.rglob("*.py")]) == 7


@pytest.mark.parametrize("name", ["Acme", "2fast", "a_b", "a/b", "../x", "a--b", "", "café", "etx-plugin-acme"])
def test_a_bad_name_is_refused(cli, name):
    cli("new-plugin", name).assert_error(2, "acme")
    assert not list(Path().iterdir())


def test_a_taken_name_is_refused(cli, install):
    install("acme", "", distribution="acme-tools")
    cli("new-plugin", "acme").assert_error(2, "taken, by acme-tools")
    cli("new-plugin", "arm").assert_error(2, "taken")


def test_nothing_is_overwritten(cli):
    assert cli("new-plugin", "acme").code == 0
    Path("etx-plugin-acme/README.md").write_text("mine")
    cli("new-plugin", "acme").assert_error(2, "exists already")
    assert Path("etx-plugin-acme/README.md").read_text() == "mine"
