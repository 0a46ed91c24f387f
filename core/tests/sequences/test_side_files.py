"""Side files and constant methods."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch

import etx
from etx.runtime import host

CONSTANTS = {"size": 3, "ids": [1, 2], "on": True, "scale": 0.5, "name": "é"}
FACTORY = """
import etx, torch
def model():
    return etx.Model(torch.nn.ReLU(), (torch.ones(1),), files={"labels.txt": open("labels.txt", "rb").read()})
"""


def export(**fields):
    return etx.export(etx.Model(torch.nn.ReLU(), (torch.ones(1),), **fields), None, etx.ExportRecipe(), verify=False)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_constant_methods_are_in_the_program():
    result = export(constant_methods=CONSTANTS)
    loaded, program = host.runtime().load_program(result.buffer), etx.Program(result.buffer, result.manifest)
    assert [loaded.load_method(name).execute([]) for name in CONSTANTS] == [[3], [1, 2], [True], [0.5], ["é"]]
    assert {name: program.method(name)() for name in CONSTANTS} == CONSTANTS
    assert program(torch.ones(1)) == 1


def test_side_files_are_saved_checked_and_replaced(tmp_path):
    path = export(files={"a.txt": b"1", "b.bin": b"\0"}).save(tmp_path / "m.pte")
    assert etx.ExportResult.read(path).files == {"a.txt": b"1", "b.bin": b"\0"}
    (tmp_path / "m.pte.files" / "mine.txt").write_text("The user's")
    export(files={"a.txt": b"2"}).save(path)
    assert contents(tmp_path / "m.pte.files") == {"a.txt": b"2", "mine.txt": b"The user's"}
    assert etx.load(path).file("a.txt") == b"2"
    (tmp_path / "m.pte.files" / "a.txt").write_text("3")
    for read in (etx.ExportResult.read, lambda path: etx.load(path).file("a.txt")):
        with pytest.raises(etx.UsageError, match="altered"):
            read(path)


def test_a_failure_while_saving_leaves_the_old_files(tmp_path, monkeypatch):
    export(files={"a.txt": b"1", "b.txt": b"1"}).save(tmp_path / "m.pte")
    before, replace, result = contents(tmp_path), os.replace, export(files={"a.txt": b"2", "c.txt": b"2"})

    def failing(source, target):
        if target.suffix == ".json":
            raise OSError(5, "Input/output error")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(etx.ExportError):
        result.save(tmp_path / "m.pte")
    with pytest.raises(etx.UsageError, match=r"a\.txt is missing"):
        dataclasses.replace(result, files={}).save(tmp_path / "m.pte")
    assert contents(tmp_path) == before


def test_the_cache_keeps_side_files_and_sees_them_change(acme, cli):
    acme()
    Path("m.py").write_text(FACTORY)
    for number, (text, is_cached) in enumerate([("cat", False), ("cat", True), ("dog", False)]):
        Path("labels.txt").write_text(text)
        outcome = cli("export", "m.py:model", "-r", "acme/fp32", "-o", f"{number}.pte", "--no-verify")
        assert Path(f"{number}.pte.files/labels.txt").read_text() == text
        assert ("cache" in outcome.out) == is_cached


@pytest.mark.parametrize(
    "fields",
    [
        *({"files": {name: b""}} for name in ("../a", "a/b", "a\\b", ".a", "")),
        {"files": {"a": b"", "A": b""}},
        {"files": {"a": "text"}},
        *({"constant_methods": {"a": value}} for value in (None, float("nan"), 2**63, torch.ones(1))),
        {"constant_methods": {"forward": 1}},
        {"logits_method": "other"},
    ],
)
def test_what_cannot_be_stored_is_refused(fields):
    with pytest.raises(etx.UsageError) as raised:
        export(**fields)
    assert raised.value.code == "bad-model"
