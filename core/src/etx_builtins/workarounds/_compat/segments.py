"""This module reads and moves the segments of a serialized program, through ExecuTorch's private serializer."""

from __future__ import annotations

import dataclasses
import importlib
import struct
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class SegmentLayout:
    """This says where a program's segments lie.

    ``segments`` has each one's offset from ``base`` and its size. ``named`` has the numbers of those that hold named
    data, and ``constants`` has the offset of each constant in the first segment.
    """

    base: int
    segments: list[tuple[int, int]]
    named: set[int]
    constants: list[int]


def _tables(program: bytes | bytearray, field: int, kind: str, many: bool = True) -> list[Any]:
    """Return the tables in the program's field of this number. The generated ``Program`` cannot read nested ones."""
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
    """Return the layout, or None unless the program has named data and has constants in its first segment."""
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
