"""What firmware must reserve for a program, in each memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from etx_plugin_arm.compilers.vela import Compiled, Memory

_FLOAT_BYTES = 4
_ALIGNMENT = 16
# What ExecuTorch writes around one partition, with some to spare.
_CONTAINER_BYTES = 4096


@dataclass(frozen=True)
class Footprint:
    """ExecuTorch's planned buffers are counted in the memory of the scratch arena, and the file in that of weights."""

    scratch_bytes: int
    fast_scratch_bytes: int
    planned_bytes: int
    file_bytes: int
    scratch_in: Memory
    file_in: Memory

    def parts(self, memory: Memory) -> dict[str, int]:
        """The file is stored in flash even if it runs from a copy."""
        places: list[tuple[str, int, list[Memory]]] = [
            ("scratch arena", self.scratch_bytes, [self.scratch_in]),
            ("fast scratch", self.fast_scratch_bytes, ["sram"]),
            ("planned buffers", self.planned_bytes, [self.scratch_in]),
            ("program file", self.file_bytes, [self.file_in, "flash"]),
        ]
        return {part: size for part, size, memories in places if size and memory in memories}

    def total(self, memory: Memory) -> int:
        return sum(self.parts(memory).values())


def footprint(partitions: Sequence[Compiled], file_bytes: int, planned_bytes: int) -> Footprint:
    """Partitions run one after another, so they share one arena."""
    heaviest = max(partitions, key=lambda partition: partition.flash_bytes)
    return Footprint(
        scratch_bytes=max(partition.scratch_bytes for partition in partitions),
        fast_scratch_bytes=max(partition.fast_scratch_bytes for partition in partitions),
        planned_bytes=planned_bytes,
        file_bytes=file_bytes,
        scratch_in=heaviest.scratch_in,
        file_in=heaviest.weights_in,
    )


def expected_sram(partition: Compiled) -> int:
    """Before memory is planned: enough SRAM for a program that is this partition, with float inputs and outputs.

    The float outputs take the place of the float inputs, which are no longer needed by then.
    """
    sides = (partition.inputs, partition.outputs)
    floats = max(sum(size.elements * _FLOAT_BYTES + _ALIGNMENT for size in side) for side in sides)
    integers = sum(size.elements * size.element_bytes + _ALIGNMENT for side in sides for size in side)
    return footprint([partition], len(partition.npz) + _CONTAINER_BYTES, floats + integers).total("sram")
