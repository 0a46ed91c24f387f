"""This is the runner for the ExecuTorch runtime that pip installed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from etx._compat import executorch_compat
from etx.errors import RunError, UnavailableError, boundary, describe
from etx.program.signature import Axis, Parameter, Signature, TensorSpec, dtype_name
from etx.registry.delegates import find_delegate
from etx.runtime import log
from etx.spec.records import Runner

NAME = "executorch"
DAMAGED = "If the file is damaged, copy it again. Otherwise export again, or with another recipe."

# These codes come from ExecuTorch's runtime/core/error.h.
_NOT_FOUND = 0x20
_CODES = {
    0x01: "an internal error, in the runtime or a backend",
    0x02: "the runtime is in the wrong state",
    0x10: "an operation is not supported, such as resizing a tensor past its bound",
    0x11: "an operation is not implemented",
    0x12: "an operator refused its arguments, such as an index out of range or an unsupported type",
    0x13: "a value has the wrong type",
    0x14: "a kernel is missing from this runtime",
    _NOT_FOUND: "a backend or resource was not found",
    0x21: "memory could not be allocated",
    0x22: "the program's data could not be read",
    0x23: "the program is invalid or damaged",
    0x24: "the program's external data is invalid",
    0x25: "the runtime ran out of resources",
    0x30: "a backend is not compatible with this program",
    0x31: "a backend could not allocate memory",
    0x32: "a backend's handle is invalid",
}


def runner(backends: Sequence[str] = (), operators: Sequence[str] = (), plugin: str | None = None) -> Runner:
    """Return the host runner for a program with these needs. If ``plugin`` is given, only it may supply a delegate."""
    load = functools.partial(HostMethod, backends=backends, operators=operators, plugin=plugin)
    return Runner(NAME, load, load_all=functools.partial(_load_all, load=load), is_host=True)


def runtime() -> Any:
    from executorch.runtime import Runtime

    # Quantize operators outside a delegate need these kernels, which register only once the runtime is loaded.
    importlib.import_module("executorch.kernels.quantized")
    return Runtime.get()


def registered() -> set[str]:
    """Return the names of the backends and kernels that are registered in this process."""
    loaded = runtime()
    return {*loaded.backend_registry.registered_backend_names, *executorch_compat.kernel_names()}


def load_llm_kernels() -> None:
    """Load the kernels for attention and cache updates. Android's and iOS's libraries for LLMs have them too."""
    with boundary("ExecuTorch's kernels for language models could not be loaded", "Install it again.", RunError):
        importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")


def _load_delegates(backends: Iterable[str], plugin: str | None) -> set[str]:
    """Load the libraries that plugins supply for backends that the runtime lacks. Return the backends still absent."""
    registry, absent = runtime().backend_registry, set()
    for backend in sorted(set(backends) - set(registry.registered_backend_names)):
        if not (delegate := find_delegate(backend, plugin)) or not delegate.library:
            absent.add(backend)
            continue
        remedy = "Build it again, against the installed ExecuTorch."
        with boundary(f"The library of {backend} could not be loaded", remedy, RunError, code="plugin-failed"):
            ctypes.CDLL(str(delegate.library))
        if backend not in registry.registered_backend_names:
            raise RunError(f"{delegate.library} does not register {backend}.", remedy, code="plugin-failed")
    return absent


def _load_all(
    program: bytes, names: Sequence[str], shares_state: bool, load: Callable[..., HostMethod]
) -> dict[str, HostMethod]:
    """Load all methods before any is called, because loading one resets the state that it shares with others."""
    first = load(program, names[0])
    return {names[0]: first} | {name: load(program, name, beside=first if shares_state else None) for name in names[1:]}


def _backends_in(program: bytes) -> list[str]:
    return [
        delegate.id
        for plan in executorch_compat.read_program(program).program.execution_plan
        for delegate in plan.delegates
    ]


def _open(program: bytes) -> Any:
    from executorch.runtime import Verification

    with _as_run_error("The program could not be loaded"):
        return runtime().load_program(program, verification=Verification.InternalConsistency)


class HostMethod:
    """One loaded method. If ``beside`` is another method, the two share a loaded program and its memory."""

    def __init__(
        self,
        program: bytes,
        name: str,
        backends: Sequence[str] = (),
        operators: Sequence[str] = (),
        beside: HostMethod | None = None,
        plugin: str | None = None,
    ) -> None:
        runtime()
        if any(operator.startswith("llama::") for operator in operators) or (not operators and b"llama::" in program):
            load_llm_kernels()
        if absent := sorted(_load_delegates(backends, plugin)):
            raise UnavailableError(
                f"This machine's ExecuTorch runtime has no {' or '.join(absent)}.",
                "Run the program on a device whose runtime has that backend.",
                code="no-runner",
            )
        if missing := sorted(set(operators) - registered()):
            raise RunError(
                f"ExecuTorch has no kernel for {', '.join(missing)}.",
                "Run it on a runtime that links one.",
                code="no-kernel",
            )
        # A method keeps neither its program nor the bytes alive. Methods of one loaded program share their memory and
        # would overwrite each other's state, so by default each gets a program of its own.
        self._bytes = program
        self._program: Any = beside._program if beside else _open(program)
        with _as_run_error(f"The method {name} could not be loaded"):
            try:
                self._method = self._program.load_method(name)
            except RuntimeError as error:
                # Without a manifest, only the program names its backends. Parsing it is slow, so it is done last.
                if executorch_compat.runtime_error_number(error) != _NOT_FOUND or _load_delegates(
                    _backends_in(program), plugin
                ):
                    raise
                self._method = self._program.load_method(name)

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[Any]:
        with _as_run_error("The program failed", "Check the inputs and the file, or export again with another recipe."):
            return list(self._method.execute(inputs))


class Declared(NamedTuple):
    """What a program says about a method: each input's type code and largest shape, and the number of outputs."""

    inputs: list[tuple[int, tuple[int, ...]]]
    outputs: int

    def signature(self) -> Signature:
        """Return a signature for the method, with made-up names.

        Do not call this in a child process. On ExecuTorch 1.6.0, the dtypes take seconds to import.
        """
        with boundary("The program has an input of no known type", DAMAGED, RunError):
            dtypes = [dtype_name(executorch_compat.scalar_type(code)) for code, _ in self.inputs]
        inputs = tuple(
            TensorSpec(
                f"input_{index}",
                dtypes[index],
                tuple(Axis(f"{index}:{axis}", 1, size) if size > 1 else size for axis, size in enumerate(sizes)),
            )
            for index, (_, sizes) in enumerate(self.inputs)
        )
        count = self.outputs
        return Signature(
            inputs,
            tuple(TensorSpec("output" if count == 1 else f"output_{index}", "", ()) for index in range(count)),
            tuple(Parameter(spec.name, index, {"tensor": index}) for index, spec in enumerate(inputs)),
            {"tensor": 0} if count == 1 else {"tuple": [{"tensor": index} for index in range(count)]},
        )


def read_methods(program: bytes) -> dict[str, Declared]:
    """Read the methods of a program that has no manifest. Call this in a child, as damage can abort the process."""
    methods = {}
    with boundary("The program could not be read", DAMAGED, RunError):
        loaded = _open(program)
        for name in sorted(loaded.method_names):
            with _as_run_error(f"The inputs of {name} could not be read"):
                meta = loaded.metadata(name)
                tensors = [meta.input_tensor_meta(index) for index in range(meta.num_inputs())]
            methods[name] = Declared([(item.dtype(), tuple(item.sizes())) for item in tensors], meta.num_outputs())
    if not methods:
        raise RunError("The program has no method.", DAMAGED)
    return methods


@contextlib.contextmanager
def _as_run_error(what: str, remedy: str = DAMAGED) -> Iterator[None]:
    """Turn a numbered error of the runtime into a ``RunError`` that explains it and quotes the runtime's log."""
    with log.listening() as heard:
        try:
            yield
        except RuntimeError as error:
            code = executorch_compat.runtime_error_number(error)
            reason = f"{_CODES[code]} (ExecuTorch error {code:#x})" if code in _CODES else describe(error)
            said = f" The runtime says: {logged}." if (logged := log.reason(heard)) else ""
            raise RunError(f"{what}: {reason}.{said}", remedy) from error
