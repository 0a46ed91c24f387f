"""These records stand in for the native objects of ExecuTorch's builders, and can be sent to another process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(eq=False)
class Tensor:
    """A tensor of QNN, as the arguments of ``TensorWrapper``."""

    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, kind: Any, dtype: Any, encoding: Any, settings: dict[str, Any], *rest: Any) -> Tensor:
        rank, sizes, dynamic, data, copies = rest
        # The native code does not read torch's type, which the other process could not unpickle without torch.
        plain = {key: value for key, value in settings.items() if key != "dtype"}
        return cls((name, kind, dtype, encoding, plain, rank, list(sizes), dynamic, np.ascontiguousarray(data), copies))


@dataclass(eq=False)
class Operator:
    """An operator of QNN. Its methods have the names of ``PyQnnOpWrapper``'s, and keep their arguments."""

    name: str
    package: str
    kind: str
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    scalars: list[tuple[Any, ...]] = field(default_factory=list)
    arrays: list[tuple[Any, ...]] = field(default_factory=list)

    def AddInputTensors(self, tensors: list[Tensor]) -> None:
        self.inputs = list(tensors)

    def AddOutputTensors(self, tensors: list[Tensor]) -> None:
        self.outputs = list(tensors)

    def AddScalarParam(self, *arguments: Any) -> None:
        self.scalars.append(arguments)

    def AddTensorParam(self, name: str, dtype: Any, rank: int, sizes: Any, data: Any, copies: bool) -> None:
        self.arrays.append((name, dtype, rank, list(sizes), np.ascontiguousarray(data), copies))
