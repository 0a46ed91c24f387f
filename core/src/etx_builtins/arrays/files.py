"""Open array files without reading them whole, so that memory does not grow with the number of samples."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import torch

from etx import limits
from etx.errors import UsageError, boundary
from etx.program.structure import as_tensor

# Pages of a mapped file count as memory until it is closed, so it is reopened after this many bytes.
_WINDOW_BYTES = 8 << 20


@dataclass(frozen=True)
class Array:
    """An array in a file, whose values are read only on request.

    ``chunks(rows)`` yields ``rows`` entries of the first dimension at a time, and yields a scalar whole. An array of
    strings also has ``texts``, which returns all its strings.
    """

    shape: tuple[int, ...]
    chunks: Callable[[int], Iterator[torch.Tensor]]
    texts: Callable[[], np.ndarray] | None = None

    def whole(self) -> torch.Tensor:
        return next(self.chunks(self.shape[0] if self.shape else 1))


# Arrays by input name, or by position where the file has no names.
Arrays = dict[str | int, Array]


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    """Return a context that reports an exception as a damaged file at ``path``."""
    return boundary(
        f"{path} is not a readable {path.suffix} file",
        "It may be damaged: save it again.",
        UsageError,
        code="bad-samples",
    )


def open_arrays(path: Path) -> list[Arrays]:
    """Return the groups of arrays in a file. There is one group, unless a ``.pt`` file holds a list of samples."""
    with reading(path):
        return _READERS[path.suffix.lower()](path)


def _check_shape(path: Path, shape: tuple[int, ...]) -> None:
    """Check a shape against the limits, since a file's header may claim any shape.

    One entry of the first dimension is the least that is read at a time, so it must fit the limit for an input.
    """
    limits.RANK.check(f"An array in {path}", len(shape) - 1)
    subject = f"An array of shape {list(shape)} in {path}"
    limits.ARRAY.check(subject, math.prod(shape))
    limits.INPUT.check(subject, math.prod(shape[1:]))


def _open_npy(path: Path) -> list[Arrays]:
    return [{0: _numpy_array(path, lambda: path.open("rb"), path.stat().st_size)}]


def _open_npz(path: Path) -> list[Arrays]:
    @contextlib.contextmanager
    def member(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            yield file

    with zipfile.ZipFile(path) as archive:
        sizes = {item.filename: item.file_size for item in archive.infolist() if item.filename.endswith(".npy")}
    arrays: Arrays = {}
    for name, size in sizes.items():
        key = name.removesuffix(".npy")
        position = key.removeprefix("arr_")  # numpy.savez's name for an unnamed array.
        unnamed = key.startswith("arr_") and position.isdigit()
        arrays[int(position) if unnamed else key] = _numpy_array(path, functools.partial(member, name), size)
    return [arrays]


def _numpy_array(path: Path, open_file: Callable[[], contextlib.AbstractContextManager[IO[bytes]]], size: int) -> Array:
    """Check the header of an array in NumPy's format, and return the array. ``size`` is its stored size in bytes."""

    def header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        old = np.lib.format.read_magic(file) == (1, 0)
        return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)

    with open_file() as file:
        shape, column_major, dtype = header(file)
        room = size - file.tell()
    _check_shape(path, shape)
    if column_major:
        limits.COLUMN_MAJOR_ARRAY.check(f"An array of shape {list(shape)} in {path}", math.prod(shape))
    if min(shape, default=0) < 0 or (not dtype.hasobject and math.prod(shape) * dtype.itemsize > room):
        raise EOFError(f"its header claims the shape {list(shape)}, and it has {room:,} bytes of data")

    def chunks(rows: int) -> Iterator[torch.Tensor]:
        if dtype.kind not in "biufc":
            raise UsageError(
                f"{path} holds {'pickled objects' if dtype.hasobject else dtype}, not numbers.",
                "Save numeric arrays. Put samples of different shapes in a folder, one file each.",
                code="bad-samples",
            )
        with reading(path), open_file() as file:
            if column_major or not shape:  # The entries of its first dimension are not contiguous.
                whole = as_tensor(np.lib.format.read_array(file), path.name)
                yield from whole.split(rows) if shape else [whole]
                return
            header(file)
            for start in range(0, shape[0], rows):
                part = (min(rows, shape[0] - start), *shape[1:])
                data = file.read(math.prod(part) * dtype.itemsize)
                yield as_tensor(np.frombuffer(data, dtype).reshape(part), path.name)

    def texts() -> np.ndarray:
        with reading(path), open_file() as file:
            return np.lib.format.read_array(file).astype(str)

    return Array(shape, chunks, texts if dtype.kind in "US" else None)


def _mapped_array(path: Path, shape: tuple[int, ...], read: Callable[[Any], torch.Tensor]) -> Array:
    """Return an array of a memory-mapped file. ``read`` takes an index into the first dimension."""
    _check_shape(path, shape)

    def chunks(rows: int) -> Iterator[torch.Tensor]:
        with reading(path):
            if not shape:
                yield read(...)
                return
            window = rows * max(1, _WINDOW_BYTES // max(1, 4 * rows * math.prod(shape[1:])))
            for start in range(0, shape[0], window):
                yield from (chunk.clone() for chunk in read(slice(start, min(start + window, shape[0]))).split(rows))

    return Array(shape, chunks)


def _open_safetensors(path: Path) -> list[Arrays]:
    def read(key: str, index: Any) -> torch.Tensor:
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(key) if index is ... else file.get_slice(key)[index]

    with safetensors.safe_open(path, "pt") as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
    return [{key: _mapped_array(path, shape, functools.partial(read, key)) for key, shape in shapes.items()}]


def _open_pt(path: Path) -> list[Arrays]:
    def load() -> list[dict[Any, Any]]:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise UsageError(
                f"{path} is damaged, or is a pickle of more than tensors. etx does not run pickled code.",
                "Save plain tensors with torch.save, or use .npz or .safetensors.",
                code="bad-samples",
            ) from error
        return [
            dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
            for sample in (
                item if isinstance(item, Mapping | tuple | list) else (item,)
                for item in (content if isinstance(content, list) else [content])
            )
        ]

    opened: dict[str, Any] = {"groups": load(), "bytes": 0}

    def read(group: int, key: Any, index: Any) -> torch.Tensor:
        if opened["bytes"] > _WINDOW_BYTES:
            opened.update(groups=load(), bytes=0)
        part = opened["groups"][group][key][index].detach()
        opened["bytes"] += part.nbytes
        return part

    groups: list[Arrays] = [
        {
            key: _mapped_array(path, tuple(value.shape), functools.partial(read, number, key))
            for key, value in group.items()
            if isinstance(value, torch.Tensor)
        }
        for number, group in enumerate(opened["groups"])
    ]
    return groups


_READERS = {".npy": _open_npy, ".npz": _open_npz, ".safetensors": _open_safetensors, ".pt": _open_pt}
SUFFIXES = tuple(_READERS)


def to_npz(outputs: Mapping[str, np.ndarray]) -> bytes:
    """Return the bytes of a ``.npz`` file.

    ``numpy.savez`` is not used, because it cannot save an array named ``file``.
    """
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return content.getvalue()
