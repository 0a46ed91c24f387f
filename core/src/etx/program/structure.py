"""Convert nested values to a list of tensors and a JSON description of the nesting, and back.

A structure is one of ``{"tensor": index}``, ``{"constant": value}``, ``{"tuple" | "list": [structure]}``, or
``{"dict" | "namedtuple" | "record": [[key, structure]], "type": name}``.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from etx import limits
from etx._compat import torch_compat
from etx.errors import UsageError

Structure = dict[str, Any]
_KINDS = ("tensor", "constant", "tuple", "list", "dict", "namedtuple", "record")


class Record:
    """A record stands in for the model's own output class. Its fields are read by attribute, name or position."""

    def keys(self) -> list[str]:
        return list(vars(self))

    def items(self) -> list[tuple[str, Any]]:
        return list(vars(self).items())

    def __getitem__(self, key: str | int) -> Any:
        return vars(self)[key] if isinstance(key, str) else list(vars(self).values())[key]


def kind_of(structure: Structure) -> str:
    return next(kind for kind in _KINDS if kind in structure)


def children(structure: Structure) -> list[tuple[Any, Structure]]:
    kind = kind_of(structure)
    if kind in ("tensor", "constant"):
        return []
    return list(enumerate(structure[kind])) if kind in ("tuple", "list") else [tuple(pair) for pair in structure[kind]]


def _container_items(value: Any) -> tuple[str, list[tuple[Any, Any]]] | None:
    """Return a container's kind and its keys and items, or None if ``value`` is not a known container."""
    if isinstance(value, Mapping):
        return "record" if dataclasses.is_dataclass(value) else "dict", list(value.items())
    if isinstance(value, Record):
        return "record", value.items()
    if dataclasses.is_dataclass(value):
        return "record", [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None) or getattr(value, "__match_args__", ())):
        return "namedtuple", list(zip(fields, value, strict=True))
    if isinstance(value, tuple | list):
        return "tuple" if isinstance(value, tuple) else "list", list(enumerate(value))
    leaves = torch_compat.registered_leaves(value)
    return None if leaves is None else ("tuple", list(enumerate(leaves)))


def flatten(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Structure:
    """Return the structure of ``value``, and add its tensors to ``tensors`` under dotted names that extend ``name``."""
    try:
        return _flatten(value, name, tensors, limits.NESTING.most)
    except RecursionError:
        raise limits.NESTING.error(f"Input {name}" if name else "The output") from None


def _flatten(value: Any, name: str, tensors: dict[str, torch.Tensor], levels: int) -> Structure:
    if isinstance(value, torch.Tensor):
        while name in tensors:
            name += "_"
        tensors[name] = value
        return {"tensor": len(tensors) - 1}
    if value is None or isinstance(value, bool | int | float | str):
        return {"constant": _constant(value)}
    parts = _container_items(value)
    if parts is None or not all(isinstance(key, str | int) for key, _ in parts[1]):
        raise UsageError(
            f"{name or 'The output'} is a {type(value).__name__}, which a program cannot take or return.",
            "Use tensors, alone or in tuples, lists, dataclasses and dicts with string keys.",
            code="unsupported-model",
        )
    if not levels:
        raise RecursionError  # torch raises the same when it flattens a registered class.
    kind, items = parts
    prefix = f"{name}." if name else ""
    described = [[key, _flatten(item, f"{prefix}{key}", tensors, levels - 1)] for key, item in items]
    if kind in ("tuple", "list"):
        return {kind: [structure for _, structure in described]}
    return {kind: described} if kind == "dict" else {kind: described, "type": type(value).__name__}


def _constant(value: Any) -> Any:
    """Return a constant as JSON. NaN and infinities are wrapped in a dict, because strict JSON lacks them."""
    return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def rebuild(structure: Structure, tensors: Sequence[Any]) -> Any:
    """Return the nested value that ``structure`` describes, with ``tensors`` filled in by index."""
    kind = kind_of(structure)
    if kind == "tensor":
        return tensors[structure["tensor"]]
    if kind == "constant":
        value = structure["constant"]
        return float(value["float"]) if isinstance(value, dict) else value
    items = {key: rebuild(child, tensors) for key, child in children(structure)}
    if kind in ("tuple", "list"):
        return tuple(items.values()) if kind == "tuple" else list(items.values())
    return items if kind == "dict" else _stand_in_class(kind, structure["type"], tuple(items))(*items.values())


@functools.cache
def _stand_in_class(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    # The model's own class is not imported: the app that loads a program need not have it.
    if kind == "namedtuple":
        return collections.namedtuple(name, fields)
    return dataclasses.make_dataclass(name, fields, bases=(Record,))


def match(structure: Structure, value: Any, name: str) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each tensor in ``value`` with its index. Raise ``UsageError`` unless it is nested as ``structure`` says."""
    kind = kind_of(structure)
    if kind == "tensor":
        yield structure["tensor"], as_input(value, name)
    elif kind == "constant":
        if isinstance(value, torch.Tensor | np.ndarray) or _constant(value) != structure["constant"]:
            raise UsageError(
                f"Input {name} was fixed at {rebuild(structure, ())!r} by the export, but got {_brief(value)}.",
                "Only tensors can vary. Export again with this value, or make the input a tensor.",
                code="bad-input",
            )
    else:
        expected, parts = children(structure), _container_items(value)
        given = dict(parts[1]) if parts else {}
        if parts and {kind, parts[0]} <= {"tuple", "list", "namedtuple"} and len(given) == len(expected):
            given = {key: item for (key, _), item in zip(expected, given.values(), strict=True)}
        if parts is None or set(given) != {key for key, _ in expected}:
            found = f"one with {list(given)}" if parts else _brief(value)
            raise UsageError(
                f"Input {name}: expected a {kind} with {[key for key, _ in expected]}, but got {found}.",
                "Nest it as the example input was.",
                code="bad-input",
            )
        for key, child in expected:
            yield from match(child, given[key], f"{name}.{key}")


def as_input(value: Any, name: str) -> torch.Tensor:
    """Convert an input to a tensor. Its size is checked first, since copying a broadcast array allocates all of it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        limits.check_input(f"Input {name}", value.shape)
    return as_tensor(value, name)


def as_tensor(value: Any, name: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    raise UsageError(
        f"Input {name}: expected a tensor, but got {_brief(value)}.",
        "Pass a tensor or a NumPy array.",
        code="bad-input",
    )


def _brief(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, int | float | str) else f"a {type(value).__name__}"
