"""Run on ExecuTorch's own runtime the partitions that a simulator has no code for, such as a CPU recipe's.

Each call of such a partition becomes a method of a new program, which has the saved payloads and weights. A call does
not say which of its arguments are results, so the method takes all of them and returns all of them.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from executorch.exir import schema

from etx._compat import executorch_compat
from etx.errors import UnavailableError
from etx.runtime import host
from etx.runtime.simulator import Function
from etx_builtins.simulation import _compat

# Tensors are this many bytes apart, because XNNPACK reads a little past the end of one.
_GAP = 64


def load(file: Any, plan: Any, simulated: Collection[str]) -> dict[int, Function]:
    """Return a function for each call of a backend that is not ``simulated``, by the position of its instruction."""
    calls = {
        position: step.instr_args
        for position, step in enumerate(plan.chains[0].instructions)
        if isinstance(step.instr_args, schema.DelegateCall)
        and plan.delegates[step.instr_args.delegate_index].id not in simulated
    }
    if not calls:
        return {}
    backends = sorted({plan.delegates[call.delegate_index].id for call in calls.values()})
    payloads: list[Any] = []
    methods = [_as_method(str(position), call, file, plan, payloads) for position, call in calls.items()]
    unused = [schema.Buffer(b"")]  # The first constant is reserved.
    program = replace(file.program, execution_plan=methods, backend_delegate_data=payloads, constant_buffer=unused)
    buffer = _compat.write_program(replace(file, program=program, mutable_data=None))
    load_all = host.runner(backends).load_all
    assert load_all is not None
    loaded = load_all(buffer, [method.name for method in methods], True)
    return {position: loaded[str(position)] for position in calls}


def _as_method(name: str, call: Any, file: Any, plan: Any, payloads: list[Any]) -> Any:
    delegate, values, size = plan.delegates[call.delegate_index], [], 0
    for declared in (plan.values[index].val for index in call.args):
        if not isinstance(declared, schema.Tensor):
            raise UnavailableError(
                f"The simulator has no {delegate.id}.", "Run the program on a device that has it.", code="no-runner"
            )
        place = schema.AllocationDetails(1, size & 0xFFFFFFFF, size >> 32)
        values.append(schema.EValue(replace(declared, allocation_info=place, data_buffer_idx=0)))
        length = math.prod(declared.sizes) * executorch_compat.scalar_type(declared.scalar_type).itemsize
        size += (length // _GAP + 2) * _GAP
    payloads.append(file.program.backend_delegate_data[delegate.processed.index])
    every = list(range(len(values)))
    step = schema.Instruction(schema.DelegateCall(0, every))
    return replace(
        plan,
        name=name,
        values=values,
        inputs=every,
        outputs=every,
        chains=[replace(plan.chains[0], inputs=every, outputs=every, instructions=[step], stacktrace=None)],
        operators=[],
        delegates=[replace(delegate, processed=replace(delegate.processed, index=len(payloads) - 1))],
        non_const_buffer_sizes=[0, size],
    )
