"""This module edits a serialized program, through ExecuTorch's private serializer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# For the largest shape of a result, it gives a float32 table and the strides with which to read that.
_View = Callable[[Sequence[int]], tuple[np.ndarray, list[int]]]


def with_strided_reads(buffer: bytes, views: Mapping[str, _View]) -> bytes:
    """Replace each call of the named kernels, which take only a shape, with ``as_strided_copy`` of a new constant."""
    from executorch.exir import schema
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    file = deserialize_pte_binary(buffer)
    file.program.segments = []  # An empty one is left, and all are written anew.
    constants = file.program.constant_buffer = file.program.constant_buffer or [schema.Buffer(b"")]
    for plan in file.program.execution_plan:

        def add(value: Any, plan: Any = plan) -> int:
            plan.values.append(schema.EValue(value))
            return len(plan.values) - 1

        for call in (item.instr_args for chain in plan.chains for item in chain.instructions):
            if isinstance(call, schema.KernelCall) and (view := views.get(plan.operators[call.op_index].name)):
                size, *results = call.args
                table, strides = view((result := plan.values[results[0]].val).sizes)
                source = dataclasses.replace(result, sizes=[len(table)], dim_order=[0], allocation_info=None)
                source.data_buffer_idx, source.shape_dynamism = len(constants), schema.TensorShapeDynamism.STATIC
                constants.append(schema.Buffer(table.tobytes()))
                steps = add(schema.IntList([add(schema.Int(stride)) for stride in strides]))
                call.args = [add(source), size, steps, add(schema.Int(0)), *results]
        for operator in (operator for operator in plan.operators if operator.name in views):
            operator.name = "aten::as_strided_copy"
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))
