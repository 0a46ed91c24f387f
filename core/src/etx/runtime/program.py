"""Load a saved program, and call it like the model that it came from."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from etx.errors import EtxWarning, RunError, UsageError, boundary, suggest
from etx.program import manifest as manifests
from etx.program import side_files, structure
from etx.program.signature import Signature
from etx.registry import catalog, versions
from etx.runtime import host
from etx.runtime.runners import get_runner, load_all, runner_for
from etx.runtime.trial import Trial
from etx.spec.records import Runner

_Run = Callable[[list[torch.Tensor]], Sequence[Any]]


class Program:
    """A loaded program. Call it as you would call the model, or use ``method(name)`` for its other methods."""

    def __init__(
        self,
        buffer: bytes,
        manifest: dict[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        *,
        runner: str | Runner | None = None,
    ) -> None:
        catalog.require("ExecuTorch", versions.checks())
        self.manifest = manifest
        manifest = manifest if manifest is None else manifests.checked(manifest, "The dict")
        chosen = get_runner(runner) if isinstance(runner, str) else runner or runner_for(manifest)
        self._load: Callable[[str], _Run] = functools.partial(chosen.load, bytes(buffer))
        if manifest is None:
            trial = Trial(bytes(buffer))
            self._signatures, self._load = trial.signatures, trial.load if chosen.name == host.NAME else self._load
        else:
            self._signatures = signatures_of(manifest)
        self._methods: dict[str, _Method] = {}
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._files = files or {}
        self._shared: _SharedMethods | None = None
        if "shares_state" in (self._signatures if manifest is None else manifest.get("constant_methods") or ()):
            self._shared = _SharedMethods(chosen, bytes(buffer), list(self._signatures))
            self._load = self._shared.load

    def file(self, name: str) -> bytes:
        """Return the content of a side file, checked against the manifest."""
        if self.manifest is None or name not in (names := self.manifest.get("files") or {}):
            remedy = suggest(name, names) if self.manifest else "Keep the manifest beside the program."
            raise UsageError(f"The program has no side file {name}.", remedy, code="bad-side-file")
        if self._path and name not in self._files:  # The file was damaged. Reading it again raises the reason.
            return side_files.read(self._path, self.manifest, name)
        return side_files.checked(name, self._files.get(name), self.manifest, name)

    @property
    def method_names(self) -> tuple[str, ...]:
        return tuple(self._signatures)

    def method(self, name: str) -> Callable[..., Any]:
        """Return the method ``name`` as a function, which keeps its state from call to call."""
        if name in (constants := (self.manifest or {}).get("constant_methods") or {}):
            return lambda: constants[name]
        name = choose_method(self._signatures, name)
        with self._lock:
            if name not in self._methods:
                self._methods[name] = _Method(name, self._signatures[name], self._load)
            return self._methods[name]

    def reset(self) -> None:
        """Restore the initial state of every method, including the functions that ``method`` has returned.

        This waits for running calls to finish. Each method is loaded again by its next call.
        """
        with self._lock:
            methods = list(self._methods.values())
        if self._shared:
            self._shared.reset()
        with contextlib.ExitStack() as stack:  # If one fails to close, the others are still reset.
            for method in methods:
                stack.callback(method.unload)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(choose_method(self._signatures, None))(*args, **kwargs)


class _SharedMethods:
    """The methods that share their memory. They are loaded together, and only one of them runs at a time."""

    def __init__(self, runner: Runner, program: bytes, names: Sequence[str]) -> None:
        self._load = lambda: dict(zip(names, load_all(runner, program, names, shares_state=True), strict=True))
        self._lock = threading.Lock()
        self._methods: Mapping[str, _Run] | None = None

    def load(self, name: str) -> _Run:
        return functools.partial(self._call, name)

    def _call(self, name: str, inputs: list[torch.Tensor]) -> Sequence[Any]:
        with self._lock:
            self._methods = self._methods or self._load()
            return self._methods[name](inputs)

    def reset(self) -> None:
        with self._lock, boundary("The runner could not close the methods", "The state is reset anyway.", RunError):
            methods, self._methods = self._methods or {}, None
            for run in methods.values():
                getattr(run, "close", lambda: None)()


class _Method:
    def __init__(self, name: str, signature: Signature, load: Callable[[str], _Run]) -> None:
        self._name, self._signature, self._load = name, signature, load
        self._lock = threading.Lock()  # A method has one set of buffers, so calls cannot overlap.
        self._run: _Run | None = self._load_method()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        inputs = signature.check(signature.bind(args, kwargs), copies=not isinstance(self._run, host.HostMethod))
        with self._lock, boundary("The runner failed", host.DAMAGED, RunError):
            if self._run is None:
                self._run = self._load_method()
            return structure.rebuild(signature.returns, signature.run(self._run, inputs))

    def unload(self) -> None:
        with self._lock, boundary(f"The runner could not close {self._name}", "The state is reset anyway.", RunError):
            run, self._run = self._run, None
            getattr(run, "close", lambda: None)()

    def _load_method(self) -> _Run:
        with boundary(f"The runner could not load {self._name}", host.DAMAGED, RunError):
            return self._load(self._name)


def load(path: str | os.PathLike[str], *, runner: str | Runner | None = None) -> Program:
    """Load a program and its side files into memory, and check them against the manifest beside the program.

    ``runner`` says where the program runs. It is a runner's name, or a runner from ``get_runner``.
    """
    buffer, manifest, files = manifests.read_with_files(Path(path), may_be_damaged=True)
    if manifest is None:
        warnings.warn(EtxWarning(manifests.missing(Path(path)), code="no-manifest"), stacklevel=2)
    program = Program(buffer, manifest, files, runner=runner)
    program._path = Path(path).absolute()
    return program


def signatures_of(manifest: Mapping[str, Any]) -> dict[str, Signature]:
    return {name: Signature.from_json(method) for name, method in manifest["methods"].items()}


def choose_method(signatures: Mapping[str, Signature], name: str | None) -> str:
    """Return the name of the method to call. The default is the only method, or else ``forward``."""
    if name is None and len(signatures) == 1:
        return next(iter(signatures))
    name = name or "forward"
    if name not in signatures:
        remedy = suggest(name, signatures, f"Name one of its methods: {', '.join(signatures)}.")
        raise UsageError(f"The program has no method named {name}.", remedy, code="unknown-method")
    return name
