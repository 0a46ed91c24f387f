"""``etx bundle --force`` over a folder that the user has worked in."""

import os
from pathlib import Path

import pytest
import torch

import etx
from etx_plugin_deploy.bundle import folder

OLD = {"app.cpp": "1", "model.h": "1", "etx/program.h": "1", "README.md": "1", "m.pte": "1", "test/a.bin": "1"}
NEW = {"app.cpp": "2", "model.h": "2", "etx/program.h": "1", "README.md": "2", "m.pte": "2", "test/b.bin": "2"}


def texts(root):
    found = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in found.items() if name != "etx-bundle.json"}


def test_files_that_nobody_edited_follow_the_new_bundle(tmp_path, recwarn):
    folder.write(tmp_path, OLD, False, "m")
    folder.write(tmp_path, NEW, True, "m")
    assert (texts(tmp_path), list(recwarn)) == (NEW, [])


def test_no_edit_is_lost_and_the_bundle_matches_its_program(tmp_path):
    folder.write(tmp_path, OLD, False, "m")
    for name in (*OLD, "test/added.txt"):
        (tmp_path / name).write_text("mine")
    with pytest.warns(etx.EtxWarning) as caught:
        folder.write(tmp_path, NEW, True, "m")
    kept = ("app.cpp", "README.md", "etx/program.h", "test/a.bin", "test/added.txt")
    expected = NEW | dict.fromkeys((*kept, "replaced-1/model.h", "replaced-1/m.pte"), "mine")
    assert texts(tmp_path) == expected | {"app.cpp.new": "2", "README.md.new": "2"}
    assert ["app.cpp" in str(item.message) for item in caught] == [True, False]
    before = texts(tmp_path)
    folder.write(tmp_path, NEW, True, "m")
    assert texts(tmp_path) == before


def test_a_bundle_with_no_record_loses_nothing(tmp_path):
    etx.save_folder(tmp_path, lambda: OLD | {"app.cpp": "mine"})
    with pytest.warns(etx.EtxWarning):
        folder.write(tmp_path, NEW, True, "m")
    earlier = {f"replaced-1/{name}": "1" for name in ("model.h", "README.md", "m.pte")}
    assert texts(tmp_path) == NEW | earlier | {"app.cpp": "mine", "app.cpp.new": "2", "test/a.bin": "1"}


def test_two_programs_share_a_folder(tmp_path):
    folder.write(tmp_path, {"a.pte": "a", "README.md": "a"}, False, "a")
    folder.write(tmp_path, {"b.pte": "b", "README.md": "b"}, True, "b")
    assert texts(tmp_path) == {"a.pte": "a", "b.pte": "b", "README.md": "b"}


def test_links_into_an_earlier_bundle_are_not_written_through(tmp_path):
    folder.write(tmp_path / "v1", OLD, False, "m")
    (tmp_path / "v2").mkdir()
    for name in os.listdir(tmp_path / "v1"):
        (tmp_path / "v2" / name).symlink_to(Path("..", "v1", name))
    folder.write(tmp_path / "v2", NEW, True, "m")
    assert texts(tmp_path / "v1") == OLD
    assert {name: (tmp_path / "v2" / name).read_text() for name in NEW} == NEW


def test_an_edited_app_outlives_a_new_program(cli, export):
    def bundle(size):
        result = export(torch.nn.Linear(2, size), (torch.ones(1, 2),))
        outcome = cli("bundle", result.save("m.pte"), "--for", "cpp", "-o", "app/", "--force")
        assert outcome.code == 0, outcome.err
        assert etx.ExportResult.read("app/m.pte").buffer == result.buffer

    bundle(2)
    edited, header = Path("app/app.cpp").read_text() + "// Mine.\n", Path("app/model.h").read_text()
    Path("app/app.cpp").write_text(edited)
    bundle(3)
    assert Path("app/app.cpp").read_text() == edited
    assert Path("app/model.h").read_text() != header
    assert not list(Path("app").glob("replaced-*"))
