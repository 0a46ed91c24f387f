"""Run a saved program on ExecuTorch's own runtime, whose QNN backend gives each partition to Qualcomm's simulator."""

from __future__ import annotations

import contextlib
import functools
import signal
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import etx
from etx_plugin_qualcomm import sdk

_Method = Callable[[list[Any]], Sequence[Any]]
_NOTE = "The saved partitions ran on Qualcomm's simulator of the NPU. No Snapdragon has run them."
_STARTUP_SECONDS = 120

# In a process that was started for one program, these are its methods.
_methods: dict[str, _Method] = {}


def runner(needs_a_process: bool) -> etx.Runner:
    """Return the runner. With ``needs_a_process`` it starts one for each program, since the simulator may crash."""
    load_all = _load_elsewhere if needs_a_process else _load_here
    load = functools.partial(_load_one, load_all)
    return etx.Runner("qualcomm-simulator", load, _NOTE, load_all=load_all, is_emulated=True)


def _load_one(load_all: Callable[..., Mapping[str, _Method]], program: bytes, method: str) -> _Method:
    return load_all(program, [method], False)[method]


def _load(program: bytes, names: Sequence[str], shares_state: bool) -> Mapping[str, _Method]:
    sdk.find().load()
    load_all = etx.get_runner("executorch").load_all
    assert load_all
    return load_all(program, names, shares_state)


def _load_here(program: bytes, names: Sequence[str], shares_state: bool) -> dict[str, _Method]:
    with _time_limit():
        return {name: _time_limit()(run) for name, run in _load(program, names, shares_state).items()}


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """End this process if the block takes too long. Nothing else can interrupt native code."""
    signal.alarm(sdk.most_seconds())
    try:
        yield
    finally:
        signal.alarm(0)


def _load_elsewhere(program: bytes, names: Sequence[str], shares_state: bool) -> dict[str, _Method]:
    sdk.find()
    process = _Process()
    process.call("load_in_worker", program, names, shares_state)
    return {name: _RemoteMethod(process, name) for name in names}


class _Process:
    """The process that holds one program. It ends when a method is closed, or when none is referred to."""

    def __init__(self) -> None:
        stack = contextlib.ExitStack()
        self._pool = stack.enter_context(etx.WorkerPool(1, reuse=True, startup_seconds=_STARTUP_SECONDS))
        self.close = weakref.finalize(self, stack.close)

    def call(self, function: str, *arguments: Any) -> Any:
        if not self.close.alive:
            raise etx.RunError("The simulator has ended.", "Reset the program, or load it again.", code="crashed")
        try:
            ((_, result),) = self._pool.run([etx.Task(f"{__name__}:{function}", arguments, sdk.most_seconds())])
        except BaseException:
            self.close()
            raise
        if isinstance(result, etx.EtxError) and result.code in ("crashed", "killed", "timeout", "out-of-memory"):
            self.close()
            slow = result.code == "timeout"
            remedy = f"Set {sdk.TIMEOUT} to more seconds." if slow else "If the file is damaged, copy it again."
            raise etx.RunError(f"Qualcomm's simulator failed. {result.cause}", remedy, code=result.code)
        if isinstance(result, etx.EtxError):
            raise result
        return result


class _RemoteMethod:
    def __init__(self, process: _Process, name: str) -> None:
        self._process, self._name, self.close = process, name, process.close

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return list(self._process.call("run_in_worker", self._name, inputs))


def load_in_worker(program: bytes, names: Sequence[str], shares_state: bool) -> None:
    _methods.update(_load(program, names, shares_state))


def run_in_worker(name: str, inputs: list[Any]) -> Sequence[Any]:
    if name not in _methods:  # The pool has started another process in place of one that was killed.
        raise etx.RunError("Something stopped its process.", "Load the program again.", code="killed")
    return _methods[name](inputs)
