"""Read and write the integers in which a backend stores a weight, as its dequantize node describes them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Constants, arguments, op_name

PER_TENSOR = "quantized_decomposed.dequantize_per_tensor.default"
_PER_CHANNEL = "quantized_decomposed.dequantize_per_channel.default"
_IN_GROUPS = "torchao.dequantize_affine.default"
_SMALLEST_SCALE = 2**-40


@dataclass(frozen=True)
class Grid:
    """A symmetric quantization grid with codes from ``low`` to ``high``.

    ``group`` consecutive weights of a row share one scale. If it is None, the whole tensor shares one.
    """

    low: int
    high: int
    group: int | None
    smallest_scale: float = _SMALLEST_SCALE

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()

    def grouped(self, matrix: torch.Tensor) -> torch.Tensor:
        """Reshape a matrix to three dimensions: rows, groups, and the weights of a group."""
        return matrix.reshape(1, 1, -1) if self.group is None else matrix.reshape(len(matrix), -1, self.group)

    def storable(self, scales: torch.Tensor, width: int) -> torch.Tensor:
        """Round the scales to what a backend stores.

        Group scales have 16 bits, of which bfloat16 is the coarsest form.
        """
        scales = scales.clamp_min(self.smallest_scale)
        return scales.bfloat16().float() if self.group and self.group < width else scales

    def covering_scales(self, groups: torch.Tensor) -> torch.Tensor:
        """Return the smallest scale for each group that clips none of its weights."""
        return torch.maximum(groups.amax(-1, keepdim=True) / self.high, groups.amin(-1, keepdim=True) / self.low)

    def nearest(self, weight: torch.Tensor) -> Rounded:
        """Round the weight to the nearest codes."""
        groups = self.grouped(weight)
        scales = self.storable(self.covering_scales(groups), weight[0].numel())
        return Rounded(self, (groups / scales).round_().clamp_(self.low, self.high).reshape(weight.shape), scales)


@dataclass(frozen=True)
class Rounded:
    """A weight on a grid.

    ``codes`` has the weight's shape, and ``scales`` that of ``Grid.grouped`` with a last size of 1.
    """

    grid: Grid
    codes: torch.Tensor
    scales: torch.Tensor

    def values(self) -> torch.Tensor:
        return (self.grid.grouped(self.codes) * self.scales).reshape(self.codes.shape)

    def packed(self, dtype: torch.dtype = torch.int8) -> Rounded:
        return replace(self, codes=self.codes.to(dtype))

    def is_rounding_of(self, weight: torch.Tensor) -> bool:
        """Tell whether the codes are ``weight`` rounded to nearest, judging by a few evenly spaced rows."""
        if weight.shape != self.codes.shape:
            return False
        rows = slice(None, None, max(1, len(weight) // 8))
        scales = self.scales if self.grid.group is None else self.scales[rows]
        steps = (self.grid.grouped(weight[rows]) / scales).clamp(self.grid.low, self.grid.high)
        return bool(((steps - self.grid.grouped(self.codes[rows])).abs() <= 0.51).all())


def read(node: Any, constants: Constants) -> Rounded | None:
    """Return the weight that ``node`` dequantizes, or None.

    It must be a constant that is dequantized symmetrically to float32, with one scale or with scales for each row.
    """
    name = op_name(node) if isinstance(node, Node) else ""
    if name not in (PER_TENSOR, _PER_CHANNEL, _IN_GROUPS) or node.meta["val"].dtype != torch.float32:
        return None
    given = arguments(node)
    codes, low, high = constants.get(given["input"]), given["quant_min"], given["quant_max"]
    if codes is None or not codes.numel() or not codes.dim() or low is None or not low < 0 < high:
        return None
    if name == PER_TENSOR:
        scales = torch.full((1, 1, 1), given["scale"])
        return None if given["zero_point"] else Rounded(Grid(low, high, None), codes, scales)
    if name == _PER_CHANNEL:
        scale, zero, group, fits = given["scales"], given["zero_points"], codes[0].numel(), given["axis"] == 0
    else:
        scale, zero, group = given["scale"], given["zero_point"], given["block_size"][-1]
        fits = list(given["block_size"]) == [1, group]
    is_symmetric = zero is None or (zero in constants and not constants[zero].any())
    if not (fits and is_symmetric and scale in constants):
        return None
    return Rounded(Grid(low, high, group), codes, constants[scale].float().reshape(len(codes), -1, 1))


def write(rounded: Rounded, like: Node, reader: Node, constants: Constants) -> Node:
    """Insert a node before ``reader`` that dequantizes ``rounded`` with the operator of ``like``, and return it."""
    given, name, grid = arguments(like), op_name(like), rounded.grid
    old = given["input"]

    def add(source: Node, values: torch.Tensor) -> Node:
        return constants.add(source.name, values.to(constants[source].dtype), is_weight=source is old)

    new: dict[str, Any] = {"input": add(old, rounded.codes), "quant_min": grid.low, "quant_max": grid.high}
    if name == PER_TENSOR:
        new["scale"] = float(rounded.scales)
    elif name == _PER_CHANNEL:
        new["scales"] = add(given["scales"], rounded.scales.flatten())
    else:
        new |= {"scale": add(given["scale"], rounded.scales[..., 0]), "block_size": [1, grid.group]}
        if given["zero_point"] is not None and grid.group != given["block_size"][-1]:
            new["zero_point"] = add(given["zero_point"], torch.zeros_like(rounded.scales[..., 0]))
    given |= new
    positional = list(given.values())[: len(like.args)]
    return Builder(reader)(like.target, *positional, **{key: given[key] for key in like.kwargs})
