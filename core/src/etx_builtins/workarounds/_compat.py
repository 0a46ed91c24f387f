"""The private names and the patches of torch, torchao and ExecuTorch that the workarounds rely on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from etx._compat.patching import replaced
from etx._compat.torch_compat import depends_on_values, map_tensors, sizes_of


@contextlib.contextmanager
def listing_operators_once() -> Iterator[None]:
    """To list the composite operators, ``run_decompositions`` reads all of them again for each namespace.

    That is a third of a small export. Nothing is kept between lists: a backend may define an operator at any time.
    """
    from torch._export import utils
    from torch.export import decomp_utils, exported_program

    def collect() -> set[Any]:
        utils._materialize_cpp_cia_ops()
        with replaced(utils, "_materialize_cpp_cia_ops", lambda: None):
            return utils._collect_all_valid_cia_ops()

    name = "_collect_all_valid_cia_ops"
    with replaced(decomp_utils, name, collect), replaced(exported_program, name, collect):
        yield


@contextlib.contextmanager
def tracing_any_size() -> Iterator[None]:
    """Mend what tracing says of two operators that meet sizes which depend on values.

    ``slice_copy`` must know on which side of a size its ends lie; ``slice`` need not, so that gives its shape.
    ``nonzero`` is said to give a transposed tensor, and the runtime's gives a plain one.
    """
    from torch._subclasses.fake_impls import op_implementations_dict as table

    aten, usual = torch.ops.aten, dict(table)

    def plain(target: Any, mode: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        if target is aten.slice.Tensor and not any(map(depends_on_values, (*args, *kwargs.values()))):
            return NotImplemented
        result = usual[target](mode, target, *args, **kwargs)
        with mode:
            return result.new_empty(result.shape)

    table[aten.slice_copy.Tensor] = functools.partial(plain, aten.slice.Tensor)
    table[aten.nonzero.default] = functools.partial(plain, aten.nonzero.default)
    try:
        yield
    finally:
        del table[aten.slice_copy.Tensor]
        table.update(usual)


@contextlib.contextmanager
def remembering_affine_shapes() -> Iterator[None]:
    """To learn the shape of a result, tracing runs the Python body of torchao's operators: a dozen others each time."""
    from torch._inductor.decomposition import decompositions
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    known: dict[Any, Any] = {}

    def call(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if type(args[0]) is not FakeTensor or get_proxy_mode() or depends_on_values(args[0]):
            return body(*args, **kwargs)
        key = body, args[0].fake_mode, repr((list(map(sizes_of, args)), kwargs))
        if key not in known:
            known[key] = body(*args, **kwargs)
        return map_tensors(lambda x: args[0].new_empty_strided(x.shape, x.stride(), dtype=x.dtype), known[key])

    with torch.library._scoped_library("torchao", "IMPL") as library:
        for name in ("choose_qparams_affine", "quantize_affine", "dequantize_affine"):
            body = decompositions[getattr(torch.ops.torchao, name).default]
            library.impl(name, functools.partial(call, body), "CompositeImplicitAutograd", allow_override=True)
        yield


@dataclasses.dataclass(frozen=True)
class SegmentLayout:
    """Each segment's offset from ``base`` and its size; which hold named data; where constants start in the first."""

    base: int
    segments: list[tuple[int, int]]
    named: set[int]
    constants: list[int]


def _tables(program: bytes | bytearray, field: int, kind: str, many: bool = True) -> list[Any]:
    """The tables in a field of the program, by its number. The generated ``Program`` cannot make nested ones."""
    package = "executorch.exir._serialize.generated.executorch_flatbuffer"
    root = importlib.import_module(f"{package}.Program").Program.GetRootAs(program)._tab
    slot = root.Offset(4 + 2 * field)
    if not slot:
        return []
    places = [root.Vector(slot) + 4 * index for index in range(root.VectorLen(slot))] if many else [root.Pos + slot]
    tables = [getattr(importlib.import_module(f"{package}.{kind}"), kind)() for _ in places]
    for table, place in zip(tables, places, strict=True):
        table.Init(program, root.Indirect(place))
    return tables


def segment_layout(program: bytes) -> SegmentLayout | None:
    """None unless the program has named data, and constants in its first segment."""
    from executorch.exir._serialize._program import _get_extended_header

    header, constants = _get_extended_header(program[:64]), _tables(program, 5, "SubsegmentOffsets", many=False)
    segments = [(item.Offset(), item.Size()) for item in _tables(program, 4, "DataSegment")]
    named = {item.SegmentIndex() for item in _tables(program, 7, "NamedData")}
    if not (header and constants and named) or constants[0].SegmentIndex() or segments[0][0] or 0 in named:
        return None
    offsets = list(map(constants[0].Offsets, range(constants[0].OffsetsLength())))
    return SegmentLayout(header.segment_base_offset, segments, named, offsets)


def move_segments(program: bytearray, offsets: Sequence[int]) -> None:
    """Write new offsets, and the new length, in place. A flatbuffer does not store an offset of 0, which stays 0."""
    from executorch.exir._serialize._program import _get_extended_header

    for table, offset in zip((item._tab for item in _tables(program, 4, "DataSegment")), offsets, strict=True):
        if field := table.Offset(4):
            struct.pack_into("<Q", program, table.Pos + field, offset)
    header = _get_extended_header(bytes(program[:64]))
    header.segment_data_size = len(program) - header.segment_base_offset
    program[8 : 8 + len(header.to_bytes())] = header.to_bytes()
