"""A saved program, called like the model that it came from."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from etx.errors import EtxWarning, RunError, UsageError, boundary, suggest
from etx.program import manifest as manifests
from etx.program import structure
from etx.program.signature import Signature
from etx.registry import catalog, discovery, versions
from etx.runtime import host
from etx.spec.records import Runner


class Program:
    """A loaded program. Call it as you would the model; ``method(name)`` gives its other methods."""

    def __init__(self, buffer: bytes, manifest: dict[str, Any] | None = None) -> None:
        catalog.require("ExecuTorch", versions.checks())
        self.manifest = manifest
        self._buffer = bytes(buffer)
        self._runner = runner_for(manifest)
        self._signatures = signatures_of(manifest) if manifest else host.read_signatures(self._buffer)
        self._methods: dict[str, Callable[..., Any]] = {}

    @property
    def method_names(self) -> tuple[str, ...]:
        return tuple(self._signatures)

    def method(self, name: str) -> Callable[..., Any]:
        """The method ``name`` as a function. It keeps its state from call to call."""
        if name not in self._methods:
            signature = self._signatures[choose_method(self._signatures, name)]
            with boundary(f"The runner could not load {name}", kind=RunError):
                self._methods[name] = _as_function(signature, self._runner.load(self._buffer, name))
        return self._methods[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(choose_method(self._signatures, None))(*args, **kwargs)


def _as_function(signature: Signature, run: Callable[[list[torch.Tensor]], Sequence[Any]]) -> Callable[..., Any]:
    lock = threading.Lock()  # A method has one set of buffers.

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs = signature.check(signature.bind(args, kwargs))
        with lock, boundary("The runner failed", kind=RunError):
            return structure.rebuild(signature.returns, signature.run(run, inputs))

    return call


def load(path: str | os.PathLike[str]) -> Program:
    """Read a program into memory, and check it against the manifest beside it."""
    buffer, manifest = manifests.read_artifact(Path(path))
    if manifest is None:
        warnings.warn(EtxWarning(manifests.missing(Path(path)), code="no-manifest"), stacklevel=2)
    return Program(buffer, manifest)


def signatures_of(manifest: Mapping[str, Any]) -> dict[str, Signature]:
    return {name: Signature.from_json(method) for name, method in manifest["methods"].items()}


def choose_method(signatures: Mapping[str, Signature], name: str | None) -> str:
    if name is None and len(signatures) == 1:
        return next(iter(signatures))
    name = name or "forward"
    if name not in signatures:
        remedy = suggest(name, signatures, f"Name one of its methods: {', '.join(signatures)}.")
        raise UsageError(f"The program has no method named {name}.", remedy, code="unknown-method")
    return name


def runner_for(manifest: Mapping[str, Any] | None) -> Runner:
    """The runner of the plugin that made a saved program, else the host's."""
    if manifest is None:
        return host.runner()
    prefix, _, name = manifest["recipe"].partition("/")
    if prefix in discovery.entry_points() and name in (plugin := discovery.load_plugin(prefix)).recipes:
        model = plugin.recipes[name].options
        stored = {key: value for key, value in manifest["options"].items() if key in model.model_fields}
        # Not validated again: an option may name a file that was only on the exporting machine.
        options = model.model_construct(**stored)
        if runner := plugin.call("create_runner", RunError, name=name, options=options, context=None):
            return runner
    return host.runner(manifest["backends"], manifest["operators"])
