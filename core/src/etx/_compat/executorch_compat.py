"""This module holds the private names and the messages of ExecuTorch that the core relies on."""

from __future__ import annotations

import copy
import dataclasses
import re
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node


def missing_kernels(error: RuntimeError) -> list[str]:
    """Return the operators that have no kernel, if that is why ``to_executorch`` failed."""
    return sorted(re.findall(r"'([^']+)'", str(error))) if "Missing out variants" in str(error) else []


def runtime_error_number(error: RuntimeError) -> int | None:
    """Return the runtime's error code. Its bindings give it only as hexadecimal text, after ``0x`` or ``0x:``."""
    found = re.search(r"(?:error|status):? 0x:?([0-9a-fA-F]+)", str(error))
    return int(found[1], 16) if found else None


def runtime_log_lines(text: str) -> list[str]:
    """Return the runtime's log messages, except the thread pool's, which say "Failed" when nothing is wrong."""
    return re.findall(r"^\[(?!cpuinfo|threadpool)[\w.]+:[0-9]+\] *(.+)", text, re.MULTILINE)


def kernel_names() -> list[str]:
    """Return the kernels that are registered now. ``Runtime`` keeps the list from when it was first used."""
    from executorch.extension.pybindings.portable_lib import _get_operator_names

    return _get_operator_names()


def scalar_type(code: int) -> torch.dtype:
    from executorch.exir.scalar_type import ScalarType
    from executorch.exir.tensor import get_scalar_type

    return get_scalar_type(ScalarType(code))


def edge_config(config: Any, check_ir_validity: bool | None) -> Any:
    """Return a copy of ``config``, or the default if it is None. Lowering writes to the configuration."""
    from executorch.exir import EdgeCompileConfig

    config = copy.copy(config) if config else EdgeCompileConfig()
    return config if check_ir_validity is None else dataclasses.replace(config, _check_ir_validity=check_ir_validity)


def edge_operator(namespace: str, name: str, overload: str = "default") -> Any:
    from executorch.exir.dialects._ops import ops

    return getattr(getattr(getattr(ops.edge, namespace), name), overload)


def transform(program: ExportedProgram, executorch_pass: Any) -> ExportedProgram:
    from executorch.exir.program._program import _transform

    return _transform(program, executorch_pass)


def set_program(manager: Any, method: str, program: ExportedProgram) -> None:
    """Replace one method's program. ``EdgeProgramManager.transform`` takes no pass that adds a constant."""
    manager._edge_programs[method] = program


def with_program(manager: Any, program: ExportedProgram) -> Any:
    """Return a copy of a one-method ``EdgeProgramManager`` that holds ``program`` and keeps the ETRecord."""
    result = copy.copy(manager)
    result._edge_programs = dict.fromkeys(manager.methods, program)
    return result


def keep_initial_value(placeholder: Node) -> None:
    """Have ExecuTorch save the values of a buffer that the program writes to. It would save only the shape."""
    placeholder.meta["et_init_buffer"] = True


def read_program(program: bytes) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(program)


def lift_constant_tensors(program: ExportedProgram) -> None:
    """Turn tensor attributes into inputs, as ``to_edge_transform_and_lower`` does before it partitions."""
    from executorch.exir.program._program import lift_constant_tensor_pass

    lift_constant_tensor_pass(program)
