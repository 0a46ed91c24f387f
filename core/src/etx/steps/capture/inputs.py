"""Check the example inputs, and name them after the model's parameters."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from etx import limits
from etx._compat import torch_compat
from etx.data.samples import split_call
from etx.errors import UsageError, suggest
from etx.job.request import InputShape
from etx.program import structure
from etx.program.signature import Parameter, noise, packed, resized


@dataclass(frozen=True)
class Example:
    """One call of the model, together with the tensors in its arguments by name."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: tuple[Parameter, ...]
    tensors: dict[str, torch.Tensor]

    def call_with(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments of the same call, with ``tensors`` in place of the example's."""
        swap = {id(old): new for old, new in zip(self.tensors.values(), tensors, strict=True)}
        return torch_compat.map_tensors(lambda tensor: swap[id(tensor)], (self.args, self.kwargs))

    def replaced(self, tensors: Sequence[torch.Tensor]) -> Example:
        tensors = [packed(tensor) for tensor in tensors]
        return Example(*self.call_with(tensors), self.parameters, dict(zip(self.tensors, tensors, strict=True)))


def describe(args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str]) -> Example:
    """Return a call as an ``Example``. ``names`` lists the parameters that can be passed by position, in order."""
    named = [names[index] if index < len(names) else f"args_{index - len(names)}" for index in range(len(args))]
    positions = {name: index for index, name in (*enumerate(names), *enumerate(named))}
    tensors: dict[str, torch.Tensor] = {}
    parameters = tuple(
        Parameter(name, positions.get(name), structure.flatten(value, name, tensors))
        for name, value in (*zip(named, args, strict=True), *kwargs.items())
    )
    return Example(tuple(args), kwargs, parameters, tensors)


def check_example(
    module: torch.nn.Module, given: Any, shapes: Sequence[InputShape] = (), linked: Sequence[str] = ()
) -> Example:
    """Check ``given`` against the module's ``forward``, apply the ``--input`` shapes, and return the example."""
    declared = inspect.signature(module.forward)
    by_position = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, parameter in declared.parameters.items() if parameter.kind in by_position]
    if given is None and not shapes and any(declared.parameters[name].default is declared.empty for name in names):
        raise UsageError(
            f"The model has no example inputs; it takes {', '.join(names)}.",
            "Give --input 1x3x224x224, return (module, example_inputs) from the factory, or pass example_inputs.",
            code="bad-example",
        )
    args, kwargs = _random_inputs(shapes) if given is None else split_call(given)
    try:
        declared.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [name for name in kwargs if name not in declared.parameters]
        takes_any = any(item.kind == item.VAR_KEYWORD for item in declared.parameters.values())
        takes = f"Its forward takes: {', '.join(declared.parameters)}."
        remedy = suggest(str(unknown[0]), declared.parameters, takes) if unknown else takes
        cause = f"there is no input named {unknown[0]}" if unknown and not takes_any else error
        raise UsageError(f"The example inputs do not fit the model: {cause}.", remedy, code="bad-example") from None
    # The program's inputs come in the order of the model's parameters, however the example was written.
    order = {name: index for index, name in enumerate(declared.parameters)}
    kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
    args = tuple(_from_numpy(value, f"number {index + 1}") for index, value in enumerate(args))
    kwargs = {name: _from_numpy(value, name) for name, value in kwargs.items()}
    # Check the limits before copying, because copying an expanded tensor allocates all of it.
    limits.check_inputs((f"Input {name}", item.shape) for name, item in describe(args, kwargs, names).tensors.items())

    # Each tensor is copied, because a tensor that is passed twice would be traced as one input.
    copies: list[torch.Tensor] = []
    args, kwargs = torch_compat.map_tensors(lambda tensor: copies.append(packed(tensor)) or copies[-1], (args, kwargs))  # type: ignore[func-returns-value]
    example = describe(args, kwargs, names)
    if hidden := [name for name, tensor in example.tensors.items() if not any(tensor is copy for copy in copies)]:
        raise UsageError(
            f"Input {hidden[0]} is inside a class that torch.export cannot look into.",
            "Register the class with torch.export.register_dataclass, or pass a dict.",
            code="bad-example",
        )
    return _apply_input_shapes(example, shapes, linked) if given is not None and shapes else example


def _from_numpy(value: Any, name: str) -> Any:
    return structure.as_input(value, name) if isinstance(value, np.ndarray) else value


def _random_inputs(shapes: Sequence[InputShape]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tensors = [
        (item.name, noise(item.shape, getattr(torch, item.dtype or "float32"), seed))
        for seed, item in enumerate(shapes)
    ]
    return tuple(tensor for name, tensor in tensors if not name), {name: tensor for name, tensor in tensors if name}


def _apply_input_shapes(example: Example, shapes: Sequence[InputShape], linked: Sequence[str]) -> Example:
    """Apply the ``--input`` shapes to the model's own example, keeping its values where possible."""
    tensors, names = dict(example.tensors), list(example.tensors)
    for index, item in enumerate(shapes):
        name = item.name or (names[index] if index < len(names) else f"number {index + 1}")
        if name not in tensors:
            raise UsageError(
                f"--input: the model's example has no input {name}.", suggest(name, names), code="bad-example"
            )
        old = tensors[name]
        dtype = getattr(torch, item.dtype) if item.dtype else old.dtype
        alike = dtype == old.dtype and len(item.shape) == old.dim()
        tensors[name] = resized(old, item.shape) if alike else noise(item.shape, dtype, index)
        for other in linked if alike and name in linked else ():
            tensors[other] = resized(tensors[other], item.shape)
    return example.replaced(list(tensors.values()))
