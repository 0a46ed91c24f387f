"""A signature says how a method is called: its tensors, their shapes, and their nesting in the model's arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etx import limits
from etx.errors import UsageError, suggest
from etx.program import structure
from etx.program.structure import Structure


@dataclass(frozen=True)
class Axis:
    """A dynamic axis with the sizes ``min``, ``min + step``, ... ``max``. Axes with the same name vary together."""

    name: str
    min: int
    max: int
    step: int = 1

    @property
    def sizes(self) -> range:
        return range(self.min, self.max + 1, self.step)

    def __str__(self) -> str:
        return f"{self.min}..{self.max}" + (f" in steps of {self.step}" if self.step > 1 else "")


@dataclass(frozen=True)
class Encoding:
    """The program holds a float input or output ``x`` as the integer ``round(x / scale) + zero_point``, clamped."""

    dtype: str
    scale: float
    zero_point: int
    min: int
    max: int

    def encode(self, tensor: torch.Tensor) -> torch.Tensor:
        codes = torch.round(tensor * (1 / self.scale)) + self.zero_point
        return codes.clamp(self.min, self.max).to(getattr(torch, self.dtype))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.float() - self.zero_point) * self.scale


@dataclass(frozen=True)
class TensorSpec:
    """The dtype and shape of a model's input or output. None in an output's shape is a size that depends on inputs."""

    name: str
    dtype: str
    shape: tuple[int | Axis | None, ...]
    encoding: Encoding | None = None

    @classmethod
    def from_json(cls, item: Mapping[str, Any]) -> TensorSpec:
        shape = tuple(
            Axis(size["name"], size["min"], size["max"], size["step"]) if isinstance(size, dict) else size
            for size in item["shape"]
        )
        if "scale" not in item:
            return cls(item["name"], item["dtype"], shape)
        encoding = Encoding(*(item[field.name] for field in dataclasses.fields(Encoding)))
        return cls(item["name"], "float32", shape, encoding)

    def to_json(self) -> dict[str, Any]:
        """Return the manifest's entry for this tensor. If it has an encoding, the entry has the encoding's dtype."""
        fields = dataclasses.asdict(self)
        encoding = fields.pop("encoding")
        return fields | (encoding or {})

    @property
    def largest(self) -> list[int]:
        """The shape with every dynamic axis at its upper bound."""
        return [axis.max if isinstance(axis, Axis) else axis or 0 for axis in self.shape]

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            size in axis.sizes if isinstance(axis, Axis) else size == axis
            for size, axis in zip(shape, self.shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Parameter:
    """An argument of the model. ``position`` is None if it can only be passed by keyword."""

    name: str
    position: int | None
    structure: Structure


@dataclass(frozen=True)
class Signature:
    """A method's flat ``inputs`` and ``outputs``, and how they nest in the model's arguments and result."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parameters: tuple[Parameter, ...]
    returns: Structure

    @classmethod
    def from_json(cls, method: Mapping[str, Any]) -> Signature:
        inputs, outputs = (tuple(map(TensorSpec.from_json, method[key])) for key in ("inputs", "outputs"))
        parameters = tuple(
            Parameter(item["name"], item["position"], item["structure"]) for item in method["parameters"]
        )
        return cls(inputs, outputs, parameters, method["returns"])

    def to_json(self) -> dict[str, Any]:
        tensors = {key: [spec.to_json() for spec in getattr(self, key)] for key in ("inputs", "outputs")}
        return dataclasses.asdict(self) | tensors

    @property
    def is_half(self) -> bool:
        return any("float16" in spec.dtype for spec in (*self.inputs, *self.outputs))

    def encode(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        """Return the inputs in the program's own dtypes, quantizing the floats that have an encoding."""
        pairs = zip(self.inputs, tensors, strict=True)
        return [s.encoding.encode(t) if s.encoding and t.is_floating_point() else t for s, t in pairs]

    def run(self, function: Callable[[list[Any]], Sequence[Any]], tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Call a program. With quantized I/O, float inputs give float outputs, and integer inputs give integers."""
        results, pairs = list(function(self.encode(tensors))), zip(self.inputs, tensors, strict=True)
        if len(results) != len(self.outputs) or any(s.encoding and not t.is_floating_point() for s, t in pairs):
            return results
        return [s.encoding.decode(t) if s.encoding else t for s, t in zip(self.outputs, results, strict=True)]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """Return the tensors of a call in the program's order. Their dtypes and shapes are not checked."""
        names = [parameter.name for parameter in self.parameters]
        takes = f"The inputs are: {', '.join(names) or '(none)'}."
        by_position = {parameter.position: parameter.name for parameter in self.parameters}
        values = {}
        for position, value in enumerate(args):
            if position in by_position:
                values[by_position[position]] = value
            elif value is not None:
                raise UsageError(
                    f"There is no input at position {position + 1}, but got {len(args)} inputs.",
                    takes,
                    code="bad-input",
                )
        for name, value in kwargs.items():
            if name not in names:
                raise UsageError(f"There is no input named {name}.", suggest(str(name), names, takes), code="bad-input")
            if name in values:
                raise UsageError(f"Input {name} is given twice, by position and by name.", takes, code="bad-input")
            values[name] = value
        tensors: dict[int, torch.Tensor] = {}
        for parameter in self.parameters:
            if parameter.name in values:
                tensors.update(structure.match(parameter.structure, values[parameter.name], parameter.name))
        for index, spec in enumerate(self.inputs):
            if index not in tensors:
                given = ", ".join(values) or "none"
                raise UsageError(f"Input {spec.name} ({spec}) is missing; got: {given}.", takes, code="bad-input")
        return [tensors[index] for index in range(len(self.inputs))]

    def check(self, tensors: Sequence[torch.Tensor], copies: bool = True) -> list[torch.Tensor]:
        """Check the tensors against the inputs' dtypes and shapes, and return them in the runtime's memory layout.

        Each is copied, unless ``copies`` is false and the tensor has that layout already.
        """
        steps: dict[str, tuple[int, str]] = {}
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            if dtype_name(tensor.dtype) not in (spec.dtype, spec.encoding and spec.encoding.dtype) or not spec.fits(
                tensor.shape
            ):
                remedy = f"Convert it to {spec.dtype}." if spec.fits(tensor.shape) else _SHAPE_REMEDY
                given = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
                raise UsageError(f"Input {spec.name}: expected {spec}, but got {given}.", remedy, code="bad-input")
            for index, (axis, size) in enumerate(zip(spec.shape, tensor.shape, strict=True)):
                if isinstance(axis, Axis):
                    here = f"axis {index} of {spec.name} is {size}"
                    step, there = steps.setdefault(axis.name, (axis.sizes.index(size), here))
                    if step != axis.sizes.index(size):
                        raise UsageError(
                            f"Inputs disagree: {there}, but {here}.", "These axes must vary together.", code="bad-input"
                        )
        return [packed(tensor) if copies or not _is_packed(tensor) else tensor.detach() for tensor in tensors]


_SHAPE_REMEDY = "Give it that shape, or export with another example or a dynamic axis."


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_packed(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return (
        is_plain
        and tensor.layout == torch.strided
        and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    )


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """Return a row-major copy of ``tensor``.

    The runtime reads a channels-last tensor as if it were row-major. ``contiguous()`` is not enough: it keeps odd
    strides on axes of size 1, from which ExecuTorch then infers the wrong layout.
    """
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return ``tensor`` cut or repeated to ``shape``, so that it holds only values that the model is known to take."""
    # Axes are cut before others grow, so that no intermediate tensor is larger than both the input and the result.
    for axis, size in sorted(enumerate(shape), key=lambda item: item[1] > tensor.shape[item[0]]):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def noise(shape: Sequence[int], dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Return seeded random values of this shape and dtype.

    Integers are 0 or 1, which is valid as an index and as a mask. Each row starts with 1, so that no mask is empty.
    """
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(tuple(shape), generator=generator).to(dtype)
    values = torch.randint(0, 2, tuple(shape), generator=generator)
    values[(..., 0) if shape else ()] = 1
    return values.to(dtype)


def made_up(spec: TensorSpec, seed: int) -> torch.Tensor:
    """Return a random input for ``spec`` at its largest size."""
    limits.check_input(f"Input {spec.name} at its largest", spec.largest)
    return noise(spec.largest, getattr(torch, spec.dtype), seed)
