"""Build a runner for a backend that the host's ExecuTorch runtime does not have."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etx.registry.active import ActivePlugins
from etx.spec.records import Runner

Function = Callable[[list[Any]], Sequence[Any]]
Backends = Mapping[str, Callable[[bytes], Function]]


def simulator(name: str, backends: Backends, note: str = "") -> Runner:
    """Return a runner that interprets the saved program. Partitions run on your code, and the rest in PyTorch.

    ``backends`` maps each backend's id to a loader, which takes the bytes from the backend's ``preprocess`` and returns
    a function that runs the partition. As on the device, that function receives one list: the inputs, and then tensors
    shaped like the outputs. It returns the outputs as tensors, arrays or raw bytes. A loader must be picklable, and
    raises ``UnavailableError`` if it cannot run on this machine. Partitions of other backends run on ExecuTorch.
    """
    load_all = functools.partial(_load_all, backends=dict(backends))
    return Runner(name, functools.partial(_load, load_all), note, load_all=load_all)


def _load(load_all: Callable[..., Mapping[str, Function]], program: bytes, method: str) -> Function:
    return load_all(program, [method], False)[method]


def _load_all(program: bytes, methods: Sequence[str], shares_state: bool, backends: Backends) -> dict[str, Function]:
    arguments = {"program": program, "methods": methods, "shares_state": shares_state, "backends": backends}
    return ActivePlugins().first_answer("interpret_methods", **arguments)
