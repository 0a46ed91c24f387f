"""Keep a large model's tensors in a temporary file: its weights once it is captured, and the rest before lowering.

The float model, the graph of each stage and the program would otherwise all be in memory at once.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import mmap
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from etx.job.method import Method
from etx.spec.context import Context
from etx.steps.environment import trim_heap

# Below this size, the libraries take more memory than the model does.
_FEWEST_BYTES = 1_000_000_000
# PyTorch reads some hundreds of megabytes in that time.
_SECONDS_BETWEEN_RELEASES, _RELEASES_BETWEEN_TRIMS = 0.08, 4
_ALIGNMENT = 64
_MAPPINGS = "generation/offloaded"


@contextlib.contextmanager
def evicting(context: Context) -> Iterator[None]:
    """Release the pages of offloaded tensors again and again during the block. PyTorch reads them back as it needs."""
    mappings, done = context.state.setdefault(_MAPPINGS, []), threading.Event()

    def release() -> None:
        for turn in itertools.count():
            if done.wait(_SECONDS_BETWEEN_RELEASES):
                return
            for mapping in mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
            if mappings and turn % _RELEASES_BETWEEN_TRIMS == 0:
                trim_heap()

    thread = threading.Thread(target=release, daemon=True)
    if hasattr(mmap, "MADV_DONTNEED"):
        thread.start()
    try:
        yield
    finally:
        done.set()


def offload(methods: Sequence[Method], context: Context) -> None:
    """Move the tensors of a large model to a file that is mapped into memory. They keep their values."""
    by_storage: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for tensor in filter(_is_plain, _tensors(methods)):
        by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    mappings: list[mmap.mmap] = context.state.setdefault(_MAPPINGS, [])
    for mapping in mappings:
        start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
        by_storage = {place: found for place, found in by_storage.items() if not start <= place < start + len(mapping)}
    contents = [_bytes_of(tensors[0]) for tensors in by_storage.values()]
    if not contents or (not mappings and sum(map(len, contents)) < _FEWEST_BYTES):
        return
    places = []
    try:
        with tempfile.TemporaryFile(prefix="etx-") as file:
            for content in contents:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places.append((file.tell(), file.write(content.numpy().data)))
            file.flush()
            mapping = mmap.mmap(file.fileno(), 0)
    except OSError:  # If the disk has no room, the tensors stay in memory.
        return
    for tensors, (offset, count) in zip(by_storage.values(), places, strict=True):
        storage = torch.frombuffer(mapping, dtype=torch.uint8, count=count, offset=offset).untyped_storage()
        for tensor in tensors:
            tensor.data = tensor.data.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    mappings.append(mapping)


def _tensors(methods: Sequence[Method]) -> Iterator[Any]:
    for method in methods:
        yield from (*method.model.module.parameters(), *method.model.module.buffers())
        for program in filter(None, (method.program, method.simulation, *(stage.program for stage in method.stages))):
            yield from (*program.state_dict.values(), *program.constants.values())


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.is_leaf and value.numel() > 0


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
