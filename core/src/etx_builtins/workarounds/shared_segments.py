"""Store only once the data that both a backend and a CPU kernel read, such as a tied embedding table.

ExecuTorch writes each side's data separately. The runtime finds a segment by its offset and size alone. So a backend's
segment can point at the same bytes among the CPU's constants, and its own copy can be dropped.
"""

from __future__ import annotations

from etx_builtins.workarounds._compat.segments import move_segments, segment_layout

_WORTH_SHARING = 1 << 16
# ExecuTorch aligns its own segments to this many bytes.
_ALIGNMENT = 128


def share_segments(program: bytes) -> bytes:
    """Return the program without the backend segments that duplicate constants of the CPU."""
    layout = segment_layout(program)
    if layout is None:
        return program
    data = memoryview(program)[layout.base :]
    twins = {}
    for index in layout.named:
        offset, size = layout.segments[index]
        for start in layout.constants if size >= _WORTH_SHARING else ():
            if start + size <= layout.segments[0][1] and data[start : start + 64] == data[offset : offset + 64]:
                if program.startswith(data[offset : offset + size], layout.base + start):
                    twins[index] = start
    if not twins:
        return program
    result, offsets = bytearray(program[: layout.base]), []
    for index, (offset, size) in enumerate(layout.segments):
        if index not in twins:
            result += bytes(-(len(result) - layout.base) % _ALIGNMENT)
        offsets.append(twins.get(index, len(result) - layout.base))
        if index not in twins:
            result += data[offset : offset + size]
    move_segments(result, offsets)
    return bytes(result)
