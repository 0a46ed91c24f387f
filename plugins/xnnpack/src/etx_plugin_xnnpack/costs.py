"""What XNNPACK's kernels cost on each class of processor. The rewrites that can be a loss are chosen by this table.

``benchmarks/costs.py`` measures it: in instructions under QEMU for Arm, and in nanoseconds for x86. Only ratios within
a row are used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

# A kernel computes this many pixels at once, and starting an operator costs as much as a sum of this many elements.
_TILE, _SETUP = 6, 1000


@dataclass(frozen=True)
class Costs:
    """In float32."""

    # A multiplication in a matrix product or a 1x1 convolution, and in any other convolution.
    matrix: float
    convolution: float
    # What each tap of a convolution adds for each filter, and for each channel that it reads.
    per_filter: float
    per_channel: float
    # What each result adds.
    per_result: float
    # A tap of a depthwise convolution, and an element of a sum or of a copy.
    depthwise: float
    pointwise: float
    copy: float
    # A matrix product in float16, as a share of that in float32.
    half: float
    # A multiplication in a linear with 4-bit weights, and a scale for each row.
    int4: float

    def operator(self, elements: int, each: float) -> float:
        return elements * each + _SETUP * self.pointwise

    def layer(self, pixels: int, channels: int, filters: int, taps: int) -> float:
        product = self.matrix if taps == 1 else self.convolution
        each_tap = channels * filters * product + filters * self.per_filter + channels * self.per_channel
        return self.operator(pixels + -pixels % _TILE, taps * each_tap + filters * self.per_result)


TABLE = {
    "cortex-a53": Costs(0.527, 0.525, 0.394, 0.143, 1.12, 1.77, 1.44, 1.16, 1.0, 0.507),
    "cortex-a76": Costs(0.315, 0.316, 0.75, 0.137, 1.15, 0.848, 1.44, 1.16, 0.52, 0.0966),
    # With SME.
    "armv9": Costs(0.0178, 0.0179, 0.227, 1.23, 0.546, 0.848, 1.44, 0.967, 0.672, 0.0191),
    "avx2": Costs(0.0201, 0.0539, 0, 0.0472, 0.112, 0.0551, 0.159, 0.143, 1.89, 0.015),
    # Derived from AVX2's row, with twice its matrix rate and a convolution kernel that keeps up with that. Only the
    # last figure is measured, with VNNI.
    "avx512": Costs(0.01, 0.01, 0, 0.0472, 0.112, 0.0551, 0.159, 0.143, 1.89, 0.0019),
}
# The default is for phones, old and usual.
_STANDS_FOR = {"any": ("cortex-a53", "cortex-a76")}
# The estimates are rough, so a rewrite must seem to save this share.
_MARGIN = 0.04


def pays(options: object, estimate: Callable[[Costs], float]) -> bool:
    """On each of the recipe's processors. ``estimate`` gives the cost with a rewrite over that without."""
    return all(estimate(row) <= 1 - _MARGIN for row in rows(options))


def rows(options: object) -> list[Costs]:
    """Return the costs of each of the recipe's processors."""
    cpu = getattr(options, "cpu", "any")
    return [TABLE[name] for name in _STANDS_FOR.get(cpu, (cpu,))]
