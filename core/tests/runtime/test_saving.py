import json
import os
import resource
import subprocess
import sys
from subprocess import PIPE

import pytest
import torch

import etx


@pytest.fixture(scope="module")
def results():
    layers = (torch.nn.Linear(64, 64) for _ in range(2))
    return [etx.export(layer, (torch.randn(1, 64),), etx.ExportRecipe(), verify=False) for layer in layers]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_missing_folder_is_made(results, tmp_path):
    path = results[0].save(tmp_path / "new folder" / "é" / "a.pte")
    assert path.read_bytes() == results[0].buffer
    assert json.loads(path.with_name("a.pte.json").read_text()) == results[0].manifest


def test_a_file_size_limit_leaves_the_old_files_whole(results, tmp_path):
    results[0].save(tmp_path / "a.pte")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(etx.ExportError, match="File too large"):
            results[1].save(tmp_path / "a.pte")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_failure_between_the_two_files_restores_the_first(results, tmp_path, monkeypatch):
    results[0].save(tmp_path / "a.pte")
    before, replace = contents(tmp_path), os.replace

    def failing(source, target):
        if target.suffix == ".json":
            raise OSError(5, "Input/output error")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(etx.ExportError, match="Input/output error"):
        results[1].save(tmp_path / "a.pte")
    assert contents(tmp_path) == before


def test_a_folder_is_no_destination(results, tmp_path):
    with pytest.raises(etx.UsageError, match="is a folder"):
        results[0].save(tmp_path)


# It stops with its files written and not yet in place, until it reads a line.
PAUSED_SAVE = """
import os, sys, etx

def pause(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".pte"):
        print(flush=True)
        sys.stdin.readline()

sys.addaudithook(pause)
etx.ExportResult(b"new", {}).save(sys.argv[1])
"""


def test_the_next_save_removes_what_a_killed_one_left_and_nothing_of_a_running_one(results, tmp_path):
    def paused(name):
        (tmp_path / name).write_bytes(b"old")
        os.utime(tmp_path / name, (0, 0))
        process = subprocess.Popen([sys.executable, "-c", PAUSED_SAVE, tmp_path / name], stdin=PIPE, stdout=PIPE)
        process.stdout.readline()
        return process

    with paused("running.pte") as running:
        needed = set(tmp_path.glob(".*"))
        for path in needed:
            os.utime(path, (0, 0))
        with paused("killed.pte") as killed:
            killed.kill()
        assert set(tmp_path.glob(".*")) > needed > set()
        results[0].save(tmp_path / "a.pte")
        assert set(tmp_path.glob(".*")) == needed
    assert (running.returncode, (tmp_path / "running.pte").read_bytes()) == (0, b"new")
    assert not list(tmp_path.glob(".*"))


def test_hidden_files_with_no_lock_go_by_their_age(results, tmp_path):
    fresh, others = [".etx-00000000-0.new", ".etx-11111111.lock"], [".etx-batch", ".etx-notes.old"]
    for name in (*fresh, *others, ".etx-22222222-0.old", ".etx-33333333.lock"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, None if name in fresh else (0, 0))
    results[0].save(tmp_path / "a.pte")
    assert sorted(path.name for path in tmp_path.glob(".*")) == fresh + others
