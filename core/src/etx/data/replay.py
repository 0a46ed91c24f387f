"""``Replay`` lets an iterator of samples be read more than once."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from etx._compat import torch_compat

_MAX_BYTES = 1_000_000_000


class Replay:
    """A replay stores the samples that it reads in a temporary file. Those past a gigabyte are yielded only once."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._offsets, self._is_full = source, list[int](), False
        self._file = tempfile.TemporaryFile(prefix="etx-")  # noqa: SIM115  It lives as long as this object.
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Any]:
        for place in self._offsets:
            self._file.seek(place)
            yield pickle.load(self._file)
        if self._is_full:
            return
        for sample in self._source:
            place = self._file.seek(0, os.SEEK_END)
            self._is_full = place > _MAX_BYTES
            if not self._is_full:
                # Tensors are cloned, because pickling a slice would store the whole tensor behind it.
                pickle.dump(torch_compat.map_instances(torch.Tensor, lambda x: x.detach().clone(), sample), self._file)
                self._offsets.append(place)
            yield sample
