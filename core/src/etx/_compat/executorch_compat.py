"""The private names and the messages of ExecuTorch that the core relies on."""

from __future__ import annotations

import copy
import dataclasses
import re
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node


def missing_kernels(error: RuntimeError) -> list[str]:
    """The operators that have no kernel, if that is why ``to_executorch`` failed."""
    return sorted(re.findall(r"'([^']+)'", str(error))) if "Missing out variants" in str(error) else []


def runtime_error_number(error: RuntimeError) -> int | None:
    """The runtime's error code, which its bindings give only as text: in hexadecimal, after ``0x`` or ``0x:``."""
    found = re.search(r"(?:error|status):? 0x:?([0-9a-fA-F]+)", str(error))
    return int(found[1], 16) if found else None


def runtime_log_lines(text: str) -> list[str]:
    """Without those of the pool of threads, which logs that it finds no Arm processor, also where it says "Failed"."""
    return re.findall(r"^\[(?!cpuinfo|threadpool)[\w.]+:[0-9]+\] *(.+)", text, re.MULTILINE)


def kernel_names() -> list[str]:
    """``Runtime`` lists only those that were registered when it was first asked for."""
    from executorch.extension.pybindings.portable_lib import _get_operator_names

    return _get_operator_names()


def scalar_type(code: int) -> torch.dtype:
    from executorch.exir.scalar_type import ScalarType
    from executorch.exir.tensor import get_scalar_type

    return get_scalar_type(ScalarType(code))


def edge_config(config: Any, check_ir_validity: bool | None) -> Any:
    """A copy, because lowering writes to the configuration."""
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
    """``EdgeProgramManager.transform`` takes no pass that adds a constant."""
    manager._edge_programs[method] = program


def with_program(manager: Any, program: ExportedProgram) -> Any:
    """A copy of an ``EdgeProgramManager`` of one method, around ``program``. It keeps the ETRecord."""
    result = copy.copy(manager)
    result._edge_programs = dict.fromkeys(manager.methods, program)
    return result


def keep_initial_value(placeholder: Node) -> None:
    """Without this mark, ExecuTorch saves only the shape of a buffer that the program writes to."""
    placeholder.meta["et_init_buffer"] = True


def read_program(program: bytes) -> Any:
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(program)


def lift_constant_tensors(program: ExportedProgram) -> None:
    """The step of ``to_edge_transform_and_lower`` between its passes and its partitioners."""
    from executorch.exir.program._program import lift_constant_tensor_pass

    lift_constant_tensor_pass(program)
