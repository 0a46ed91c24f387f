"""Try a program that has no checksum in a child process first, because a damaged program can abort the runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from etx.errors import EtxError, RunError, boundary
from etx.runtime import host
from etx.runtime.child import Child


class Trial:
    """A trial has a child process read the program, load each method, and make each method's first call.

    The program then runs in this process, which is faster and may have kernels or backends that the user loaded.
    """

    def __init__(self, program: bytes) -> None:
        self._program = program
        self._has_run: set[str] = set()
        with Child(keep=True) as child:
            self._has_extra_kernels = not host.registered() <= child.call(host.registered)
            methods = child.call(host.read_methods, program)
            self._errors = child.call(_load_each, program, list(methods))
        self.signatures = {name: declared.signature() for name, declared in methods.items()}

    def load(self, name: str) -> Callable[[list[Any]], Sequence[Any]]:
        self._raise(self._errors.get(name))
        return functools.partial(self._call, name, host.HostMethod(self._program, name))

    def _call(self, name: str, method: host.HostMethod, inputs: list[Any]) -> Sequence[Any]:
        if name not in self._has_run:
            with Child(keep=True) as child:
                self._raise(child.call(_attempt, self._program, name, inputs))
            self._has_run.add(name)
        return method(inputs)

    def _raise(self, error: EtxError | None) -> None:
        if error and not self._has_extra_kernels:
            raise error


def _load_each(program: bytes, names: Sequence[str]) -> dict[str, EtxError | None]:
    return {name: _attempt(program, name) for name in names}


def _attempt(program: bytes, name: str, inputs: list[Any] | None = None) -> EtxError | None:
    """Load, optionally run, and free a method, and return any error. Writes out of bounds tend to show on freeing."""
    try:
        with boundary(f"The method {name} failed", host.DAMAGED, RunError):
            method = host.HostMethod(program, name)
            if inputs is not None:
                method(inputs)
    except EtxError as error:
        return error
    return None
