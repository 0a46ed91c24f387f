import json
import os
import resource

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
