"""Represent a linear layer or a convolution together with the float weights from which it was rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from etx.graph import Builder, Constants, arguments, channel_axis
from etx_plugin_common.simulation import grids, products
from etx_plugin_common.simulation.grids import Rounded
from etx_plugin_common.simulation.ranges import Range
from etx_plugin_common.simulation.rotation import rotate

aten = torch.ops.aten
TARGETS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding)
# An int32 bias is stored in units of the input's scale times the weight's. It must leave room for the layer's sum.
_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Origin:
    """The float layer, as an index into ``context.float_weights()``, its bias, and how its channels were changed.

    ``outputs`` and ``inputs`` are factors. After those, the channels were rotated in blocks of the given sizes.

    ``Network.remember`` keeps it for later passes, and for a draft that puts the layer back in float. It holds an index
    so that no second copy of the model's weights is needed.
    """

    index: int | None
    bias: torch.Tensor | None
    outputs: torch.Tensor | None = None
    inputs: torch.Tensor | None = None
    output_block: int = 1
    input_block: int = 1

    def __call__(self, floats: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        assert self.index is not None
        return self.weight(floats[self.index]), self.bias

    def weight(self, base: torch.Tensor) -> torch.Tensor:
        """Return the float weight, given the one that the model had."""
        weight = rotate(rescale_weight(base, self.outputs, self.inputs), self.input_block)
        return weight if self.output_block == 1 else rotate(weight.T, self.output_block).T.contiguous()

    def linear(self, x: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
        """Return a linear's float result. This changes ``x`` and the result, and so needs no copy of the weight."""
        x = rotate(x, self.input_block)
        y = products.linear(x if self.inputs is None else x * self.inputs, base)
        y = rotate(y if self.outputs is None else y * self.outputs, self.output_block)
        return y if self.bias is None else y + self.bias


def rescale_weight(weight: torch.Tensor, outputs: torch.Tensor | None, inputs: torch.Tensor | None) -> torch.Tensor:
    """Return the weight multiplied by a factor for each output channel and a factor for each input channel."""
    if outputs is not None:
        weight = weight * outputs.reshape(-1, *[1] * (weight.dim() - 1))
    if inputs is not None:
        groups = len(inputs) // weight.shape[1]
        weight = (_by_input(weight, groups) * inputs.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    return weight


def _by_input(weight: torch.Tensor, groups: int) -> torch.Tensor:
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


@dataclass(eq=False, kw_only=True)
class Layer:
    """A linear layer or a convolution whose weight and bias a pass may change.

    ``source`` is its input before ``rounding``. ``rounded`` is None for a layer in float. Only a layer that ``is_own``
    may get other weights, since a changed copy of shared weights would take more space. The exception is an output
    layer that shares its weight only with the table of some ``lookups``, which can be rescaled with it.
    """

    node: Node
    source: Node
    rounding: Range | None
    base: torch.Tensor | None
    origin: Origin
    rounded: Rounded | None
    bias: torch.Tensor | None
    is_own: bool
    lookups: Sequence[Node] = ()
    _read: tuple[Origin, Rounded | None, torch.Tensor | None] = field(init=False)

    def __post_init__(self) -> None:
        self._read = (self.origin, self.rounded, self.bias)

    @property
    def is_linear(self) -> bool:
        return self.node.target is aten.linear.default

    @property
    def is_static(self) -> bool:
        return self.rounding is not None and self.rounding.scale is not None

    @property
    def size(self) -> int:
        return (self.exact() if self.rounded is None else self.rounded.codes).numel()

    @property
    def axis(self) -> int:
        """Return the channel dimension of the layer's input and result, counted from the end."""
        return channel_axis(self.node)

    @property
    def groups(self) -> int:
        return int(arguments(self.node).get("groups", 1))

    def exact(self) -> torch.Tensor:
        """Return the float weight, or the dequantized weight if the float one is not known."""
        if self.base is None:
            assert self.rounded is not None
            return self.rounded.values()
        return self.origin.weight(self.base)

    def weight(self) -> torch.Tensor:
        """Return the weight that the program will compute with."""
        return self.exact() if self.rounded is None else self.rounded.values()

    def input_gains(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the sum of the squared weights of each input channel."""
        return _by_input(weight, self.groups).square().sum((1, 3)).flatten()

    def apply(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Return the layer's result with this weight and bias. It is computed on the device of ``weight``."""
        if self.is_linear:
            return products.linear(x, weight, bias)
        given = (None if item is None else item.to(weight.device) for item in (x, weight, bias))
        return self.node.target(*given, *list(arguments(self.node).values())[3:]).cpu()  # type: ignore[operator]

    def given(self, x: torch.Tensor) -> torch.Tensor:
        """Return the input as the layer receives it, after rounding."""
        return self.rounding.round(x) if self.rounding else x

    def rescale(self, outputs: torch.Tensor | None = None, inputs: torch.Tensor | None = None) -> None:
        """Multiply the weights of each output or input channel, and round them again."""
        old = self.origin
        factors = {"outputs": _product(old.outputs, outputs), "inputs": _product(old.inputs, inputs)}
        self.origin = replace(old, bias=_product(old.bias, outputs, True), **factors)  # type: ignore[arg-type]
        self.bias = _product(self.bias, outputs, True)
        self._round()

    def rotate(self, outputs: int = 1, inputs: int = 1) -> None:
        """Rotate a linear's output channels or its input channels in blocks, and round its weights again."""
        if outputs > 1:
            exact, self.bias = (
                None if bias is None else rotate(bias, outputs) for bias in (self.origin.bias, self.bias)
            )
            self.origin = replace(self.origin, bias=exact, output_block=outputs)
        self.origin = replace(self.origin, input_block=max(inputs, self.origin.input_block))
        if max(outputs, inputs) > 1:
            self._round()

    def _round(self) -> None:
        if self.rounded is not None:
            self.rounded = self.rounded.grid.nearest(self.exact()).packed()

    def shift(self, amount: torch.Tensor) -> None:
        """Add ``amount`` to the result of both the float layer and the rounded layer."""
        self.origin = replace(self.origin, bias=amount if self.origin.bias is None else self.origin.bias + amount)
        self.bias = amount if self.bias is None else self.bias + amount

    def write(self, constants: Constants) -> None:
        """Write the layer's changes into the graph."""
        (origin, rounded, bias), given = self._read, arguments(self.node)
        new: dict[str, Any] = {}
        moved = self.rounding.factor if self.rounding else 1.0
        if self.is_static and self.is_own and (self.rounded is not rounded or self.bias is not bias or moved != 1):
            self._make_room_for_bias()
        if self.rounded is not None and self.rounded is not rounded:
            new["weight"] = grids.write(self.rounded, given["weight"], self.node, constants)
        elif (
            self.origin.outputs is not origin.outputs
            or self.origin.inputs is not origin.inputs
            or self.origin.output_block != origin.output_block
        ):
            new["weight"] = constants.add(given["weight"].name, self.exact())
        if self.lookups and self.origin.inputs is not origin.inputs:
            self._write_table(constants, origin.inputs)
        integers = grids.read(given["bias"], constants)
        if self.bias is not None and integers is not None:
            if new or self.bias is not bias or moved != 1:
                if self.rounded is not None and rounded is not None:
                    moved = moved * self.rounded.scales.double() / rounded.scales.double()  # type: ignore[assignment]
                scales = (integers.scales.double() * moved).float()
                steps = (integers.grid.grouped(self.bias).double() / scales).round()
                codes = steps.clamp(integers.grid.low, integers.grid.high).reshape(-1)
                new["bias"] = grids.write(Rounded(integers.grid, codes, scales), given["bias"], self.node, constants)
        elif self.bias is not None and self.bias is not bias:
            new["bias"] = constants.add(f"{self.node.name}_bias", self.bias)
        if new:
            self.node.args, self.node.kwargs = tuple((given | new).values()), {}

    def _write_table(self, constants: Constants, before: torch.Tensor | None) -> None:
        """Rescale the embedding table like the weight, so that one copy is stored, and scale its lookups back."""
        assert self.origin.inputs is not None
        name = self.lookups[0].all_input_nodes[0].name
        table = constants.add(name, self.exact())
        factors = constants.add(f"{name}_factors", (1 if before is None else before) / self.origin.inputs)
        for lookup in self.lookups:
            add = Builder(lookup)
            rows = add(lookup.target, table, *lookup.args[1:], **lookup.kwargs)
            lookup.replace_all_uses_with(add(aten.mul.Tensor, rows, factors))

    def _make_room_for_bias(self) -> None:
        """Enlarge the weight's scales where the bias would not fit into an int32 otherwise."""
        if self.rounded is None or self.bias is None or self.rounding is None or self.rounding.scale is None:
            return
        old, least = self.rounded, self.bias.abs() / (self.rounding.scale * self.rounding.factor * _LARGEST_BIAS)
        scales = torch.maximum(old.scales, least.max() if old.grid.group is None else least[:, None, None])
        if not torch.equal(scales, old.scales):
            codes = (old.grid.grouped(old.values()) / scales).round().reshape(old.codes.shape)
            self.rounded = Rounded(old.grid, codes, scales).packed()


def _product(old: torch.Tensor | None, factors: torch.Tensor | None, is_bias: bool = False) -> torch.Tensor | None:
    if old is None:
        return None if is_bias else factors
    return old if factors is None else old * factors
