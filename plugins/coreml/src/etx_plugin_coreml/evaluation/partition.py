"""Run a saved partition as ExecuTorch's Core ML delegate does, with the evaluator in the place of Core ML."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import etx
from etx_plugin_coreml import _compat
from etx_plugin_coreml.evaluation import operators
from etx_plugin_coreml.evaluation.function import Evaluator
from etx_plugin_coreml.package import Package

# The delegate refuses any other argument. It converts these to and from the model's types as C++ does.
PASSABLE = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)


class Partition:
    """A loaded partition. A call takes its inputs followed by tensors for its outputs, and returns the outputs."""

    def __init__(self, payload: bytes) -> None:
        if (package := Package.from_bytes(payload)) is None:
            raise etx.UnavailableError(
                "A Core ML partition is compiled already, or is shared between methods, so etx cannot evaluate it.",
                "Verify the program on a Mac.",
                code="no-runner",
            )
        specification = _compat.ct.proto.Model_pb2.Model.FromString(bytes(package.model))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "weight.bin").write_bytes(package.weights)
            self._evaluate = Evaluator(_compat.read_program(specification, folder).functions["main"])
        self._inputs, self._outputs = package.inputs, package.outputs
        self._declared = {item.name: item.type.multiArrayType for item in specification.description.input}
        # The delegate keeps the names in ordered sets, so a repeated name would shift the later tensors.
        if any(len(set(names)) < len(names) for names in (self._inputs, self._outputs)):
            raise etx.RunError("A Core ML partition has two inputs or two outputs of one name.")

    def __call__(self, arguments: list[Any]) -> list[torch.Tensor]:
        for item in arguments:
            if not isinstance(item, torch.Tensor) or item.dtype not in PASSABLE:
                kind = getattr(item, "dtype", type(item).__name__)
                raise etx.RunError(f"ExecuTorch cannot pass {kind} to or from Core ML.")
        # A tensor with no axis travels with one.
        inputs = {name: torch.atleast_1d(x).detach() for name, x in zip(self._inputs, arguments, strict=False)}
        self._check_shapes({name: list(x.shape) for name, x in inputs.items()})
        results = self._evaluate({name: x.numpy() for name, x in inputs.items()})
        pairs = zip(self._outputs, arguments[len(inputs) :], strict=True)
        outputs = [(operators.tensor(results[name]).to(like.dtype), like) for name, like in pairs]
        return [x if like.dim() else x.reshape(()) for x, like in outputs]

    def _check_shapes(self, shapes: dict[str, list[int]]) -> None:
        """Core ML takes only the declared shapes. Enumerated shapes must also have one position in all their lists."""
        positions = []
        for name, shape in shapes.items():
            declared = self._declared[name]
            if listed := declared.enumeratedShapes.shapes:
                positions.append({index for index, item in enumerate(listed) if list(item.shape) == shape})
            elif not _is_in_range(shape, declared):
                raise etx.RunError(f"Core ML's input {name} does not take the shape {shape}.")
        if positions and not set.intersection(*positions):
            raise etx.RunError(f"The shapes {list(shapes.values())} are not among those that Core ML was given.")


def _is_in_range(shape: Sequence[int], declared: Any) -> bool:
    ranges = [(item.lowerBound, item.upperBound) for item in declared.shapeRange.sizeRanges]
    ranges = ranges or [(size, size) for size in declared.shape]
    return len(shape) == len(ranges) and all(low <= x <= high for x, (low, high) in zip(shape, ranges, strict=True))
