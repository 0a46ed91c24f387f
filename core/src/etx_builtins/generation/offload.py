"""Keep a large model's tensors in a temporary file, from the point where they are only read.

The float model, the graph of each stage and the program would otherwise all be in memory at once.
"""

from __future__ import annotations

import collections
import contextlib
import mmap
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from etx.job.method import Method
from etx.spec.context import Context
from etx.steps.environment import trim_heap
from etx.steps.quantize.slices import InSlices

# Below this size, the libraries take more memory than the model does.
_FEWEST_BYTES = 1_000_000_000
_MOST_RESIDENT_BYTES = 100_000_000
_ALIGNMENT = 64
_MAPPING = "generation/offloaded"


def evicting(context: Context) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the pages of offloaded tensors are released soon after PyTorch has read them."""
    mapping = context.state.get(_MAPPING)
    return _Evicting(mapping) if mapping and hasattr(mmap, "MADV_DONTNEED") else contextlib.nullcontext()


def offload(methods: Sequence[Method], context: Context) -> None:
    """Move the tensors of a large model to a file that is mapped into memory. They keep their values."""
    by_storage: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for tensor in filter(_is_plain, _tensors(methods)):
        by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    contents = [_bytes_of(tensors[0]) for tensors in by_storage.values()]
    if sum(map(len, contents)) < _FEWEST_BYTES:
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
    context.state[_MAPPING] = mapping


def _tensors(methods: Sequence[Method]) -> Iterator[Any]:
    for method in methods:
        yield from (*method.model.module.parameters(), *method.model.module.buffers())
        for program in filter(None, (method.program, method.simulation, *(stage.program for stage in method.stages))):
            yield from (*program.state_dict.values(), *program.constants.values())


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.is_leaf and value.numel() > 0


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _Evicting(InSlices):
    """A torch function mode that releases the mapped pages whenever enough of them have been read."""

    def __init__(self, mapping: mmap.mmap) -> None:
        super().__init__()
        start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
        self._mapping, self._addresses, self._read = mapping, range(start, start + len(mapping)), len(mapping)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._read > _MOST_RESIDENT_BYTES:
            self._mapping.madvise(mmap.MADV_DONTNEED)
            trim_heap()
            self._read = 0
        # Count each weight as float32, since a quantized graph makes a float32 copy of each weight in turn.
        self._read += sum(4 * item.numel() for item in args if _is_plain(item) and item.data_ptr() in self._addresses)
        return super().__torch_function__(function, types, args, kwargs)
