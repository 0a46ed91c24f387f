import os

import pytest

from etx_plugin_devkit import scaffold


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """The scaffold, on the import path of new processes. ``acme(file, old, new)`` edits it."""
    source = scaffold.write("acme", tmp_path) / "src"
    info = source / "etx_plugin_acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: etx-plugin-acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[etx]\nacme = etx_plugin_acme\n")
    monkeypatch.syspath_prepend(source)
    monkeypatch.setenv("PYTHONPATH", str(source), prepend=os.pathsep)

    def edit(file, old, new):
        path = source / "etx_plugin_acme" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return edit
