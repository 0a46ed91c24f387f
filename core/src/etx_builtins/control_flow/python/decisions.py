"""Find each place at which the model's Python needs a tensor's value, and make it a decision between two paths."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from etx._compat import torch_compat
from etx._compat.patching import Function, patch
from etx.errors import chain, is_user_code
from etx_builtins.control_flow import _compat
from etx_builtins.control_flow.outline import MOST_PATHS
from etx_builtins.control_flow.python.paths import Paths
from etx_builtins.control_flow.python.value_readers import REPLACEMENTS


def trace(module: torch.nn.Module, proceed: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Trace as usual. If that needs a tensor's value, trace again along every path."""
    owners = (sys.modules.get(type(part).__module__) for part in module.modules())
    namespaces: dict[int, dict[str, Any]] = {}
    for attempt in itertools.count():
        try:
            with _following_paths(list(namespaces.values())) if attempt else contextlib.nullcontext():
                return proceed()
        except Exception as error:
            if not any(map(_compat.needs_a_value, links := chain(error))):
                raise
            # The function that failed may be in a file whose ``len`` is still Python's own.
            found = [frame.f_globals for link in links for frame, _ in traceback.walk_tb(link.__traceback__)]
            found += [vars(owner) for owner in owners if owner]
            new = {id(names): names for names in found if is_user_code(names.get("__file__") or "<")}
            if attempt and new.keys() <= namespaces.keys():
                raise
            namespaces |= new
    raise AssertionError


@contextlib.contextmanager
def _following_paths(namespaces: list[dict[str, Any]]) -> Iterator[None]:
    paths = Paths()

    def call(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _compat.tracer():
            return original(module, *args, **kwargs)
        with contextlib.nullcontext() if paths.is_active else _Intercepting(paths):
            return paths.call(module, functools.partial(original, module), args, kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_compat.around_each_module(call))
        stack.enter_context(_compat.ignoring_checks_of_known_sizes(paths.is_conditional))
        stack.enter_context(patch(torch.SymBool, "__bool__", functools.partial(_truth, paths)))
        stack.enter_context(patch(torch.SymInt, "__index__", functools.partial(_number, paths)))
        stack.enter_context(patch(torch.Tensor, "__iter__", functools.partial(_rows, paths)))
        for names in namespaces:
            stack.enter_context(patch(names, "len", length, default=len))
            stack.enter_context(patch(names, "range", functools.partial(_range, paths), default=range))
        yield


class _Intercepting(TorchFunctionMode):
    def __init__(self, paths: Paths) -> None:
        super().__init__()
        self._paths = paths

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _compat.tracer():
            if func in (torch.Tensor.__bool__, torch.is_nonzero, torch.Tensor.is_nonzero):
                if args[0].numel() == 1 and not _compat.has_known_value(args[0]):
                    return self._paths.decide(args[0])
            func = REPLACEMENTS.get(func, func)
        return func(*args, **(kwargs or {}))


def _is_unknown(paths: Paths, value: Any) -> bool:
    return paths.is_active and bool(_compat.tracer()) and torch_compat.depends_on_values(value)


def _truth(paths: Paths, original: Function, value: torch.SymBool) -> bool:
    return paths.decide(value) if _is_unknown(paths, value) else original(value)


def _number(paths: Paths, original: Function, value: torch.SymInt) -> int:
    """Take one path for each value of a number that has only a few."""
    low, high = torch_compat.size_range(value)
    if not _is_unknown(paths, value) or high is None or high - low >= MOST_PATHS or not bool(value >= low):
        return original(value)
    return next((number for number in range(low, high) if value == number), high)


def length(original: Function, items: Any) -> Any:
    """Return a tensor's length as a symbolic size. Python's ``len`` would force it to a plain number."""
    return items.shape[0] if isinstance(items, torch.Tensor) and items.dim() else original(items)


def _range(paths: Paths, original: Function, *ends: Any) -> Any:
    if len(ends) > 2 or not ends or not isinstance(ends[-1], torch.SymInt) or not _is_unknown(paths, ends[-1]):
        return original(*ends)
    return _count(ends[0] if ends[1:] else 0, ends[-1])


def _count(number: int, end: Any) -> Iterator[int]:
    while number < end:
        yield number
        number += 1


def _rows(paths: Paths, original: Function, x: torch.Tensor) -> Iterator[torch.Tensor]:
    if not x.dim() or not _is_unknown(paths, x.shape[0]):
        return original(x)
    return (x[number] for number in _count(0, x.shape[0]))
