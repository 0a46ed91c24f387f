"""Keep one value for each sample in a temporary file, so that memory does not grow with the number of samples."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate


@dataclass(frozen=True)
class _StoredTensor:
    """The offset of a tensor in the file, with its shape and dtype."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Spool:
    """An append-only list in a temporary file. Each value is a tensor, a number or a tuple of those."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="etx-")  # noqa: SIM115  It lives as long as this object.
        weakref.finalize(self, self._file.close)
        self._values: list[Any] = []

    def append(self, value: Any) -> int:
        """Store ``value``, and return its index."""
        self._values.append(map_aggregate(value, self._store))
        return len(self._values) - 1

    def __getitem__(self, index: int) -> Any:
        return map_aggregate(self._values[index], self._load)

    def _store(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        place = _StoredTensor(self._file.seek(0, os.SEEK_END), tuple(value.shape), value.dtype)
        is_packed = value.is_contiguous() and value.dim() > 0 and value.stride(-1) == 1
        self._file.write(_bytes_of(value if is_packed else torch.empty(place.shape, dtype=value.dtype).copy_(value)))
        return place

    def _load(self, value: Any) -> Any:
        if not isinstance(value, _StoredTensor):
            return value
        tensor = torch.empty(value.shape, dtype=value.dtype)
        self._file.seek(value.offset)
        self._file.readinto(_bytes_of(tensor))
        return tensor


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().view(-1).view(torch.uint8).numpy() if tensor.numel() else bytearray()
