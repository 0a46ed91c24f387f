"""``etx.load`` and ``etx run``."""

import gc
import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import etx


class Scale(torch.nn.Module):
    def forward(self, image, gain):
        return image * gain


@pytest.fixture(scope="module")
def result():
    return etx.export(Scale(), (torch.randn(1, 3, 2, 2), torch.ones(1)), etx.ExportRecipe(), verify=False)


@pytest.fixture
def path(result, tmp_path):
    np.savez(tmp_path / "in.npz", image=np.ones((1, 3, 2, 2), np.float32), gain=np.float32([2]))
    return result.save(tmp_path / "a.pte")


X, TWO = torch.arange(12.0).reshape(1, 3, 2, 2), torch.tensor([2.0])


@pytest.mark.parametrize(
    "x", [X.to(memory_format=torch.channels_last), X.transpose(2, 3), X[:, :1].expand(1, 3, 2, 2), X.numpy()]
)
def test_any_layout_gives_the_right_numbers(path, x):
    assert_close(etx.load(path)(x, TWO), torch.as_tensor(x) * 2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X.double(), TWO), r"image: expected float32 \[1, 3, 2, 2\], but got float64"),
        ((X[0], TWO), r"image: expected float32 \[1, 3, 2, 2\], but got float32 \[3, 2, 2\]"),
        ((X,), r"gain \(float32 \[1\]\) is missing; got: image"),
        ((X, TWO, TWO), "no input at position 3"),
        ((X, 2), "gain: expected a tensor"),
    ],
)
def test_a_bad_input_is_named(path, args, message):
    with pytest.raises(etx.UsageError, match=message):
        etx.load(path)(*args)


def test_a_method_outlives_its_program_and_its_file(path):
    method = etx.load(path).method("forward")
    path.write_bytes(b"")
    gc.collect()
    assert_close(method(X, TWO), X * 2)


def test_a_later_call_leaves_an_earlier_result_alone(path):
    program = etx.load(path)
    first = program(X, TWO)
    program(X + 1, TWO)
    assert_close(first, X * 2)


def test_an_error_code_becomes_words(portable):
    _, program = portable(torch.nn.Embedding(4, 2), (torch.tensor([1]),), verify=False)
    with pytest.raises(etx.RunError, match="index out of range"):
        program(torch.tensor([9]))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:]]
)
def test_damage_is_refused_by_checksum(path, cli, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(etx.UsageError, match="checksum"):
        etx.load(path)
    cli("run", path, "--inputs", "in.npz", "-o", "out.npz").assert_error(2, "checksum")
    cli("inspect", path).assert_error(2, "checksum")


def test_damage_with_no_manifest_still_ends_in_a_message(path, cli):
    data = path.read_bytes()
    path.with_suffix(".pte.json").unlink()
    for damaged in (data[:8], data[: len(data) // 2], b"", data[:40] + b"\xff" * 64 + data[104:]):
        path.write_bytes(damaged)
        outcome = cli("run", path, "--inputs", "in.npz", "-o", "out.npz")
        assert outcome.code in (1, 2)
        outcome.assert_error(outcome.code, "error: ")


def test_a_program_with_no_manifest_runs_with_a_warning(path, cli):
    path.with_suffix(".pte.json").unlink()
    with pytest.warns(etx.EtxWarning, match="not checked"):
        assert_close(etx.load(path)(X, TWO), X * 2)
    assert cli("run", path, "--inputs", "in.npz", "-o", "out.npz").code == 0
    assert np.load("out.npz")["output"].sum() == 24


@pytest.mark.parametrize("shape", [(1, 3, 2, 2), (5, 3, 2, 2), (5, 1, 3, 2, 2)], ids=["one", "joined", "stacked"])
def test_run_keeps_the_layout_of_its_inputs(path, cli, shape):
    image = np.random.default_rng(0).random(shape, np.float32)
    np.savez("in.npz", gain=np.full(shape[: len(shape) - 3], 2, np.float32), image=image)
    assert cli("run", path, "--inputs", "in.npz", "-o", "out/o.npz").code == 0
    np.testing.assert_array_equal(np.load("out/o.npz")["output"], image * 2)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[:50], "not valid JSON"),
        (lambda text: "[]", "not a valid manifest"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "Upgrade etx"),
        (lambda text: text.replace('"inputs"', '"in"'), "methods.forward.inputs"),
    ],
)
def test_a_bad_manifest(path, cli, edit, words):
    manifest = path.with_suffix(".pte.json")
    manifest.write_text(edit(manifest.read_text()))
    cli("inspect", path).assert_error(2, words)


def test_inspect_shows_the_manifest(path, result, cli):
    assert cli("inspect", path, "--json").json == result.manifest
    assert "image   float32 [1, 3, 2, 2]" in cli("inspect", path).out
