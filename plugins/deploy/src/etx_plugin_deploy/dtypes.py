"""This module lists each type of tensor, with its number in ExecuTorch and its names in C and C++."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class DataType(NamedTuple):
    """A data type has a number and two names. Where C has no such type, ``c`` names an integer that holds its bits."""

    code: int
    cpp: str
    c: str


_ATEN = "::executorch::aten::"
BY_NAME = {
    "uint8": DataType(0, "std::uint8_t", "uint8_t"),
    "int8": DataType(1, "std::int8_t", "int8_t"),
    "int16": DataType(2, "std::int16_t", "int16_t"),
    "int32": DataType(3, "std::int32_t", "int32_t"),
    "int64": DataType(4, "std::int64_t", "int64_t"),
    "float16": DataType(5, f"{_ATEN}Half", "uint16_t"),
    "float32": DataType(6, "float", "float"),
    "float64": DataType(7, "double", "double"),
    "complex32": DataType(8, "", ""),
    "complex64": DataType(9, "std::complex<float>", ""),
    "complex128": DataType(10, "std::complex<double>", ""),
    # std::vector<bool> is no array.
    "bool": DataType(11, "std::uint8_t", "uint8_t"),
    "bfloat16": DataType(15, f"{_ATEN}BFloat16", "uint16_t"),
    "float8_e5m2": DataType(23, "", ""),
    "float8_e4m3fn": DataType(24, "", ""),
    "float8_e5m2fnuz": DataType(25, "", ""),
    "float8_e4m3fnuz": DataType(26, "", ""),
    "uint16": DataType(27, "std::uint16_t", "uint16_t"),
    "uint32": DataType(28, "std::uint32_t", "uint32_t"),
    "uint64": DataType(29, "std::uint64_t", "uint64_t"),
}
NAME_OF_CODE = {entry.code: name for name, entry in BY_NAME.items()}


def name_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Return a tensor's bytes in row-major order."""
    import torch

    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()
