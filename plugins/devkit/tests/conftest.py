import os

import pytest

from etx.registry import discovery
from etx_plugin_devkit import scaffold


@pytest.fixture
def add_scaffold(monkeypatch):
    """``add_scaffold(name, parent, runtime)`` writes a scaffold, and puts it on the import path of every process."""

    def forget():
        discovery.entry_points.cache_clear()
        discovery.load_plugin.cache_clear()

    def add(name, parent, runtime):
        folder, package = scaffold.write(name, parent, runtime), f"etx_plugin_{name.replace('-', '_')}"
        info = folder / "src" / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: etx-plugin-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[etx]\n{name} = {package}\n")
        monkeypatch.syspath_prepend(folder / "src")
        monkeypatch.setenv("PYTHONPATH", str(folder / "src"), prepend=os.pathsep)
        forget()
        return folder

    yield add
    forget()


@pytest.fixture
def acme(tmp_path, add_scaffold):
    """The scaffold without C++ is installed as acme. ``acme(file, old, new)`` edits it."""
    folder = add_scaffold("acme", tmp_path, "python")

    def edit(file, old, new):
        path = folder / "src/etx_plugin_acme" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return edit
