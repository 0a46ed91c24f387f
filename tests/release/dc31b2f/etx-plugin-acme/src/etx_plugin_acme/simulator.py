"""Run a compiled partition on the host. etx runs the rest of the program, and compares it with the model."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

KERNELS: dict[str, Callable[..., Any]] = {
    "aten.add.Tensor": np.add,
    "aten.mul.Tensor": np.multiply,
    "aten.relu.default": lambda x: np.maximum(x, 0),
    "aten.addmm.default": lambda bias, x, weight: bias + x @ weight,
}


def load(payload: bytes) -> Callable[[list[Any]], list[Any]]:
    compiled = json.loads(payload)

    def run(arguments: list[Any]) -> list[Any]:
        """As on the device, the inputs are followed by tensors shaped like the outputs."""
        values = {name: tensor.numpy() for name, tensor in zip(compiled["inputs"], arguments, strict=False)}
        for step in compiled["steps"]:
            values[step["result"]] = KERNELS[step["operator"]](*(values[name] for name in step["inputs"]))
        return [values[name] for name in compiled["outputs"]]

    return run
