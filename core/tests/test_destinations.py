"""What a command may replace, and what it leaves behind."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

MODELS = """
import etx, pathlib, torch

def labelled(text=b"cat"):
    pathlib.Path("started").touch()
    return etx.Model(torch.nn.Linear(2, 2), (torch.ones(1, 2),), files={"labels.txt": text})

def other():
    return labelled(b"dog")
"""
WRONG = """
def load(program, method):
    return lambda inputs: [inputs[0] + 99]

@hook
def create_runner():
    return etx.Runner("wrong", load)
"""


@pytest.fixture
def export(acme, cli):
    acme()
    Path("m.py").write_text(MODELS)

    def run(path, *flags, model="m.py:labelled"):
        return cli("export", model, "-r", "acme/fp32", "-o", path, "--no-verify", *flags)

    return run


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_only_a_program_is_replaced_and_the_refusal_comes_first(export):
    assert export("a.pte").code == 0
    program = etx.ExportResult.read("a.pte").buffer
    etx.export(
        etx.Model(torch.nn.ReLU(), (torch.ones(1),), files={"front.pte": program}),
        None,
        etx.ExportRecipe(),
        verify=False,
    ).save("b.pte")
    for name in ("weights.pt", "weights.pte"):
        torch.save({"weight": torch.ones(2)}, name)
    for name in ("config.json", "c.pte.json"):
        Path(name).write_text('{"format": 1, "hidden_size": 2}')
    np.savez("samples.npz", input=np.ones((3, 2), np.float32))
    Path("link.pte").symlink_to("weights.pt")
    Path("d.pte.files").write_text("mine")
    Path("started").unlink()
    before = contents()
    names = "weights.pt weights.pte link.pte config.json config c.pte samples.npz m.py a.pte.json d.pte /dev/stdout"
    for name in (*names.split(), "a.pte.files/labels.txt", "b.pte.files/front.pte"):
        outcome = export(name, "--json")
        assert (outcome.code, json.loads(outcome.out)["error"]["code"]) == (2, "cannot-write"), name
        with pytest.raises(etx.UsageError):
            etx.ExportResult.read("a.pte").save(name)
    assert contents() == before


@pytest.mark.parametrize("name", ["a.pte", "a.pte.json", "a.pte.files/labels.txt"])
@pytest.mark.parametrize("size", [0, 2, 40])
def test_a_damaged_export_can_be_made_again(export, name, size):
    assert export("a.pte").code == 0
    os.truncate(name, size if name != "a.pte.json" or not size else size + 20)
    assert export("a.pte").code == 0
    assert etx.ExportResult.read("a.pte").files == {"labels.txt": b"cat"}


def test_a_file_of_the_users_among_the_side_files_is_not_replaced(export):
    assert export("a.pte", model="demo:digits").code == 0
    Path("a.pte.files").mkdir()
    Path("a.pte.files/labels.txt").write_text("mine")
    export("a.pte").assert_error(2, "labels.txt exists")
    assert Path("a.pte.files/labels.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("link", "names"),
    [
        (os.symlink, ["a.pte"]),
        (os.symlink, ["a.pte.json"]),
        (os.symlink, ["a.pte.files"]),
        (os.symlink, ["a.pte", "a.pte.json", "a.pte.files/labels.txt"]),
        (os.link, ["a.pte", "a.pte.json", "a.pte.files/labels.txt"]),
    ],
)
def test_a_link_into_an_earlier_release_is_replaced_and_not_followed(export, link, names):
    assert export("v1/a.pte").code == 0
    before = contents("v1")
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        link(Path("v1", name).absolute(), name)
    assert export("a.pte", model="m.py:other").code == 0
    assert etx.ExportResult.read("a.pte").files == {"labels.txt": b"dog"}
    assert contents("v1") == before
    assert not any(path.is_symlink() for path in Path().rglob("*"))


def test_a_save_keeps_a_files_mode(export):
    assert export("a.pte").code == 0
    Path("a.pte").chmod(0o640)
    assert export("a.pte", model="m.py:other").code == 0
    assert stat.S_IMODE(Path("a.pte").stat().st_mode) == 0o640


def test_a_final_slash_names_a_folder(export, cli):
    assert export("new/").out.startswith("new/m-labelled.pte: ")
    assert export("new/", model="demo:digits").out.startswith("new/digits.pte: ")
    assert etx.ExportResult.read("new/digits.pte").save("other/") == Path("other/model.pte")
    np.savez("in.npz", x=np.ones((1, 1, 8, 8), np.float32))
    assert cli("run", "new/digits.pte", "--inputs", "in.npz", "-o", "out/").code == 0
    assert np.load("out/digits.outputs.npz")["output"].shape == (1, 10)


def test_run_replaces_only_outputs(export, cli):
    assert export("a.pte").code == 0
    for name in ("in.npz", "samples.npz"):
        np.savez(name, input=np.ones((1, 2), np.float32))
    os.link("in.npz", "same.npz")
    before = contents()
    for name in ("in.npz", "same.npz", "samples.npz", "a.pte", "a.pte.json", "a.pte.files/labels.txt", "m.py"):
        cli("run", "a.pte", "--inputs", "in.npz", "-o", name).assert_error(2, name)
    assert contents() == before
    np.savez("out.npz", output=np.zeros(1))
    assert cli("run", "a.pte", "--inputs", "in.npz", "-o", "out.npz").code == 0
    Path("a.pte.json").unlink()  # So the names differ from those of the run before.
    np.savez("in.npz", np.ones((1, 2), np.float32))
    assert cli("run", "a.pte", "--inputs", "in.npz", "-o", "out.npz").code == 0


def test_the_inputs_of_a_failed_export_are_private_and_are_cleared(acme, cli, cache_folder):
    acme(WRONG)
    Path("m.py").write_text(MODELS)
    Path("c.pte.failed.npz").write_text("mine")
    for name in ("a.pte", "b.pte", "c.pte"):
        assert cli("export", "m.py:labelled", "-r", "acme/fp32", "-o", name).code == 3
    saved = [Path("a.pte.failed.npz"), *cache_folder.rglob("*.npz")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in saved] == [0o600] * 2
    np.savez("b.pte.failed.npz", input=np.zeros(2))
    assert cli("cache", "clear", "--json").json["failed_inputs"] == 2
    assert sorted(map(str, Path().glob("*.npz"))) == ["b.pte.failed.npz", "c.pte.failed.npz"]
    assert not list(cache_folder.glob("failures/*"))


def test_a_manifest_keeps_the_folder_of_a_pip_line_and_no_other(install, tmp_path, monkeypatch):
    for folder in ("plugins", "secret"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path)
    install("p", "@hook\ndef check_methods(plan): plan.context.note('pip install ./plugins/a for ./secret/b')")
    result = etx.export(torch.nn.ReLU(), (torch.ones(1),), etx.ExportRecipe(), plugins=["p"], verify=False)
    assert result.manifest["notes"] == ["pip install ./plugins/a for b"]
