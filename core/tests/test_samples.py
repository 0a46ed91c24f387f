"""Files of samples."""

import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import etx
from etx.data import folders, samples
from etx.program.signature import Axis, Parameter, Signature, TensorSpec

DATA = torch.arange(24.0).reshape(6, 4)


def read(path, *shapes, warnings=None):
    inputs = tuple(TensorSpec(name, "float32", shape) for name, shape in zip("xy", shapes, strict=False))
    parameters = tuple(Parameter(spec.name, index, {"tensor": index}) for index, spec in enumerate(inputs))
    signature = Signature(inputs, (), parameters, {})
    context = etx.Context(warnings=[] if warnings is None else warnings)
    return [sample.tensors for sample in samples.stream("calibration", path, signature, etx.Model(None), context)]


WRITERS = {
    "a.npz": lambda path, data: np.savez(path, x=data),
    "unnamed.npz": lambda path, data: np.savez_compressed(path, data),
    "float64.npy": lambda path, data: np.save(path, data.double()),
    "fortran.npy": lambda path, data: np.save(path, np.asfortranarray(data)),
    "big-endian.npy": lambda path, data: np.save(path, data.numpy().astype(">f4")),
    "a.safetensors": lambda path, data: safetensors.torch.save_file({"x": data}, path),
    "tensor.pt": lambda path, data: torch.save(data, path),
    "UPPER.PT": lambda path, data: torch.save({"x": data}, path),
    "list.pt": lambda path, data: torch.save([(row,) for row in data], path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("data", [DATA, DATA[:, None]], ids=["joined", "stacked"])
def test_every_format_and_layout_gives_the_same_samples(tmp_path, name, data):
    WRITERS[name](tmp_path / name, data)
    assert torch.equal(torch.stack([x for (x,) in read(tmp_path / name, (1, 4))]), DATA[:, None])


def test_a_folder_is_read_in_order_and_strays_are_mentioned(tmp_path):
    (tmp_path / "b").mkdir()
    np.save(tmp_path / "a.npy", DATA[:2])
    np.savez(tmp_path / "b" / "c.npz", x=DATA[2:])
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "notes.txt").touch()
    warnings = []
    assert torch.equal(torch.cat([x for (x,) in read(tmp_path, (1, 4), warnings=warnings)]), DATA)
    assert len(warnings) == 1
    assert "notes.txt" in warnings[0]


def test_a_short_last_batch_is_not_dropped(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    assert torch.equal(read(tmp_path / "a.npy", (4, 4))[1][0], DATA[[4, 5, 4, 5]])


def test_a_dynamic_batch_takes_any_number_of_rows(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    assert torch.equal(torch.cat([x for (x,) in read(tmp_path / "a.npy", (Axis("b", 1, 4), 4))]), DATA)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": DATA, "z": DATA}, "no array for input y .* it holds x, z"),
        ({"x": DATA, "y": DATA[:, :3]}, r"input y with shape \[6, 3\]"),
        ({"x": DATA, "y": DATA[:5]}, "6 of x, 5 of y"),
        ({"x": DATA[:0], "y": DATA[:0]}, "empty"),
        ({"x": DATA, "y": DATA.byte()}, r"sample 0 of .*Input y: expected float32 .* got uint8"),
        ({"x": DATA, "y": np.full((6, 4), None)}, "pickled objects"),
    ],
)
def test_a_mismatched_file(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(etx.UsageError, match=message):
        read(tmp_path / "a.npz", (1, 4), (1, 4))


@pytest.mark.parametrize("name", ["a.npz", "float64.npy", "a.safetensors", "tensor.pt"])
@pytest.mark.parametrize("keep", [0, 0.7])
def test_a_corrupt_file_is_named(tmp_path, name, keep):
    path = tmp_path / name
    WRITERS[name](path, DATA)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(etx.UsageError, match=f"{name} is"):
        read(path, (1, 4))


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_posing_as_data_is_not_run(tmp_path, save):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(Trap(), tmp_path / "a.pt")
    with pytest.raises(etx.UsageError, match="pickle"):
        read(tmp_path / "a.pt", (1, 4))
    assert not (tmp_path / "ran").exists()


def test_linked_subfolders_are_read_once_and_circles_are_not_followed(tmp_path):
    for name, rows in {"data/a": DATA[:2], "far/b": DATA[2:4], "data/.store/c": DATA[4:], "beside": DATA}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, rows)
    links = {"b": "../far", "b/back": "../data", "c": ".store", "again": ".", "twice": "b", "up": "..", "z": "gone"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    (tmp_path / "data/.hidden").touch()
    warnings = []
    assert torch.equal(torch.cat([x for (x,) in read(tmp_path / "data", (1, 4), warnings=warnings)]), DATA)
    assert warnings == [f"1 file among the samples is not an array and was left out. It is {tmp_path}/data/z."]
    visible = folders.files_in(tmp_path / "data")
    assert folders.files_in(tmp_path / "data", hidden=True) == [tmp_path / "data/.hidden", *visible]
