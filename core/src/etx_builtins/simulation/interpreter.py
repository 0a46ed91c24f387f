"""Interpret the instructions of a saved method in Python, using the memory plan that the program has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type, stride_from_dim_order

from etx._compat import executorch_compat
from etx.errors import RunError
from etx.runtime.simulator import Backends, Function
from etx_builtins.simulation import host_partitions, kernels

# ExecuTorch plans the buffers of methods that share state in the arena with this number.
_SHARED_ARENA = 2


def load(program: bytes, methods: Sequence[str], shares_state: bool, backends: Backends) -> dict[str, Function]:
    """Load each of the methods. With ``shares_state``, their buffers are in the same memory."""
    file, shared = executorch_compat.read_program(program), None
    if shares_state:
        sizes = (plan.non_const_buffer_sizes[_SHARED_ARENA:] for plan in file.program.execution_plan)
        shared = torch.zeros(max((found[0] for found in sizes if found), default=0), dtype=torch.uint8)
    return {name: Plan(file, name, backends, shared) for name in methods}


class Plan:
    """One method, loaded for interpretation. Instructions refer by index to ``_values``, the table of values."""

    def __init__(self, file: Any, method: str, backends: Backends, shared: torch.Tensor | None) -> None:
        self._file = file
        (self._plan,) = (plan for plan in self._file.program.execution_plan if plan.name == method)
        payloads = self._file.program.backend_delegate_data
        self._partitions = {
            index: backends[delegate.id](bytes(payloads[delegate.processed.index].data))
            for index, delegate in enumerate(self._plan.delegates)
            if delegate.id in backends
        }
        self._on_host = host_partitions.load(self._file, self._plan, backends)
        self._kernels = kernels.find([(operator.name, operator.overload) for operator in self._plan.operators])
        # A reshape has no instruction: it is a second tensor at the same address.
        self._arenas = [torch.zeros(size, dtype=torch.uint8) for size in self._plan.non_const_buffer_sizes]
        if shared is not None:
            self._arenas[_SHARED_ARENA : _SHARED_ARENA + 1] = [shared]
        self._values: list[Any] = [self._initial_value(value.val) for value in self._plan.values]

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        for index, tensor in zip(self._plan.inputs, inputs, strict=True):
            self._write(index, tensor)
        instructions, position = self._plan.chains[0].instructions, 0
        while position < len(instructions):
            step, position = instructions[position].instr_args, position + 1
            if isinstance(step, schema.KernelCall):
                self._call_kernel(step)
            elif isinstance(step, schema.DelegateCall):
                self._call_delegate(step, self._on_host.get(position - 1) or self._partitions[step.delegate_index])
            elif isinstance(step, schema.MoveCall):
                self._values[step.move_to] = self._values[step.move_from]
            elif isinstance(step, schema.JumpFalseCall):
                if not torch.as_tensor(self._values[step.cond_value_index]).all():
                    position = step.destination_instruction
        return [self._values[index].clone() for index in self._plan.outputs]

    def _initial_value(self, value: Any) -> Any:
        if isinstance(value, schema.Tensor):
            tensor = self._planned_tensor(value, value.sizes)
            if value.data_buffer_idx and tensor.numel():
                buffers = self._file.mutable_data if value.allocation_info else self._file.program.constant_buffer
                data = bytearray(buffers[value.data_buffer_idx].storage)
                flat = torch.frombuffer(data, dtype=tensor.dtype, count=tensor.numel())
                tensor.copy_(flat.as_strided(tensor.shape, tensor.stride()))
            return tensor
        if isinstance(value, schema.Double):
            return float(value.double_val)
        if isinstance(value, schema.Int | schema.Bool | schema.String | schema.DoubleList | schema.BoolList):
            return next(iter(vars(value).values()))
        return None if isinstance(value, schema.Null) else value  # A list of indices is looked up on use.

    def _planned_tensor(self, declared: Any, sizes: Sequence[int]) -> torch.Tensor:
        """Return a tensor of these sizes in the memory that was planned for ``declared``."""
        dtype, count = get_scalar_type(ScalarType(declared.scalar_type)), math.prod(sizes)
        is_static = declared.shape_dynamism == schema.TensorShapeDynamism.STATIC
        if (
            len(sizes) != len(declared.sizes)
            or count > math.prod(declared.sizes)
            or (is_static and list(sizes) != declared.sizes)
        ):
            raise RunError(f"A result has the shape {list(sizes)}, and the program has room for {declared.sizes}.")
        if (place := declared.allocation_info) and count:
            flat = self._arenas[place.memory_id][place.memory_offset :][: count * dtype.itemsize].view(dtype)
        else:
            flat = torch.zeros(count, dtype=dtype)
        return flat.as_strided(tuple(sizes), stride_from_dim_order(list(sizes), list(declared.dim_order)))

    def _read(self, index: int) -> Any:
        value: Any = self._values[index] if index >= 0 else None
        is_indirect = isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList)
        return [self._read(item) for item in value.items] if is_indirect else value

    def _write(self, index: int, result: Any) -> None:
        declared = self._plan.values[index].val
        if isinstance(declared, schema.TensorList):
            for item, part in zip(declared.items, result, strict=True):
                self._write(item, part)
        elif isinstance(declared, schema.Tensor):
            self._values[index] = self._planned_tensor(declared, result.shape).copy_(result.clone())
        else:
            self._values[index] = result

    def _call_kernel(self, step: Any) -> None:
        kernel = self._kernels[step.op_index]
        results = kernel.run([self._read(index) for index in step.args[: kernel.inputs]])
        for index, result in zip(step.args[0 if kernel.in_place else kernel.inputs :], results, strict=False):
            self._write(index, result)

    def _call_delegate(self, step: Any, partition: Function) -> None:
        arguments = [self._read(index) for index in step.args]
        copies = [item.clone() if isinstance(item, torch.Tensor) else item for item in arguments]
        results = list(partition(copies))
        for index, result in zip(step.args[len(step.args) - len(results) :], results, strict=True):
            old = self._values[index]
            if isinstance(result, bytes):
                result = torch.frombuffer(bytearray(result), dtype=old.dtype).reshape(old.shape)
            if (result := torch.as_tensor(result)).dtype != old.dtype:
                raise RunError(f"A partition gave {result.dtype}, and the program takes {old.dtype}.")
            self._write(index, result)
