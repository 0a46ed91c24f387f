"""This module holds the private names of coremltools, ExecuTorch and torch that this plugin uses.

It is the plugin's only import of coremltools. ``test_coreml_compat.py`` fails when a name moves.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

import etx


def _without_logs() -> contextlib.AbstractContextManager[None]:
    return etx.patch(logging.Logger, "isEnabledFor", lambda *args, **kwargs: False)


# On import, coremltools reports each framework that it has not been tested with, and each part that needs a Mac.
with _without_logs(), warnings.catch_warnings(action="ignore"):
    import coremltools as ct
    from coremltools.converters.mil import converter
    from coremltools.converters.mil.frontend.milproto.load import load as _load_program
    from coremltools.converters.mil.frontend.torch.converter import TranscriptionContext
    from coremltools.converters.mil.frontend.torch.internal_graph import InternalTorchIRNode
    from coremltools.converters.mil.frontend.torch.ops import convert_single_node
    from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
    from coremltools.converters.mil.frontend.torch.utils import TorchFrontend
    from coremltools.converters.mil.mil import Builder as mb
    from coremltools.converters.mil.mil import Function, Program, Var, get_new_symbol, types
    from coremltools.converters.mil.mil.passes import pass_pipeline
    from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY
    from coremltools.converters.mil.mil.scope import ScopeInfo, ScopeSource
    from coremltools.converters.mil.mil.types.symbolic import is_symbolic
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.compiler.coreml_preprocess import MULTIMETHOD_WEIGHT_SHARING_STRATEGY
    from executorch.exir.backend.backend_details import PreprocessResult

__all__ = ["Function", "Program", "Var", "ct", "get_new_symbol", "is_symbolic", "mb", "types"]

INT4 = types.nptype_from_builtin(types.int4)
# MIL's builder keeps its current block and its counters of names for the whole process.
_BUILDER = threading.RLock()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Build MIL in this block. It shows no log or progress bar, and its names do not depend on earlier programs."""
    with _BUILDER, _without_logs(), etx.patch(pass_pipeline, "tqdm", lambda _bar, passes, **_: passes):
        converter._reset_conversion_state()
        yield


def made_for(name: str) -> contextlib.AbstractContextManager[None]:
    """Give the MIL operators of this block an origin, which coremltools' passes hand on to their replacements."""
    return mb.scope(ScopeInfo(source=ScopeSource.EXIR_STACK_TRACE, data=[name]))


def origin(operation: Any) -> str:
    return next(iter(operation.scopes.get(ScopeSource.EXIR_STACK_TRACE, ())), "")


def has_translation(node: Node) -> bool:
    return _TORCH_OPS_REGISTRY.get_func(node.target.__name__) is not None  # type: ignore[union-attr]


def translate(node: Node, values: Mapping[Node, Any]) -> Any:
    """Add the MIL operators that coremltools' PyTorch frontend has for ``node``, and return their result."""
    context = TranscriptionContext(frontend=TorchFrontend.EXECUTORCH)
    for source in node.all_input_nodes:
        context.add(values[source], source.name)
    internal = InternalTorchIRNode.from_exir_node(node)
    internal.meta = {"stack_trace": node.name}
    convert_single_node(context, internal)
    return context[node.name]


def finish_translation(program: Program) -> None:
    """Replace the frontend's provisional operators, and raise if Core ML could not take the program."""
    for name in ("torch::torch_upsample_to_core_upsample", "torch::torch_tensor_assign_to_core"):
        PASS_REGISTRY[name](program)
    PASS_REGISTRY["common::dead_code_elimination"](program)
    program._check_early_error_out_for_invalid_program()


def read_program(specification: Any, weights_folder: str) -> Program:
    """Rebuild a saved model's program. coremltools checks each operator's types and shapes as it does so."""
    with building():
        return _load_program(specification, specification.specificationVersion, weights_folder)


def without_date(specification: Any) -> None:
    key = "com.github.apple.coremltools.conversion_date"
    del specification.description.metadata.userDefined[key]
    build = specification.mlProgram.attributes["buildInfo"].immediateValue.dictionary.values
    for entry in [entry for entry in build if "date" in entry.key.immediateValue.tensor.strings.values[0]]:
        build.remove(entry)


class _Known:
    """This stands for a ``Var`` whose value is known."""

    def __init__(self, value: Any) -> None:
        self.val = self.sym_val = value[()] if isinstance(value, np.ndarray) else value
        self.shape, self.rank = np.shape(value), np.ndim(value)

    @property
    def dtype(self) -> Any:
        return types.numpy_type_to_builtin_type(self.val.dtype)


def value_inference(operation: Any) -> Callable[..., Any]:
    """Return coremltools' value inference for ``operation``, as a function of the values of its inputs."""
    stand_in = object.__new__(type(operation))
    vars(stand_in).update(vars(operation))

    def infer(**values: Any) -> Any:
        known = {name: list(map(_Known, x)) if isinstance(x, list) else _Known(x) for name, x in values.items()}
        if isinstance(flag := known.get("keep_dims"), _Known):  # From 2.3 on, numpy's reductions refuse its own bool.
            flag.val = flag.sym_val = bool(flag.val)
        vars(stand_in).update(known, _input_vars=known)
        try:
            return stand_in.value_inference()
        finally:
            vars(stand_in).update(dict.fromkeys(known), _input_vars=None)

    return infer


def compile_specs(compute_units: str) -> list[Any]:
    """Return what the runtime reads as it loads a partition, and what makes ExecuTorch lower each method alone."""
    return [
        CoreMLBackend.generate_compute_unit_compile_spec(ct.ComputeUnit[compute_units.upper()]),
        CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec(
            MULTIMETHOD_WEIGHT_SHARING_STRATEGY.DISABLED
        ),
    ]


def converting_with(function: Callable[[ExportedProgram], bytes]) -> contextlib.AbstractContextManager[None]:
    """Convert each partition with ``function``. ExecuTorch's backend cannot keep single operators in float32."""

    def preprocess(_original: Any, partition: ExportedProgram, _specs: Any) -> PreprocessResult:
        return PreprocessResult(function(partition))

    return etx.patch(CoreMLBackend, "preprocess", preprocess)


def expression(size: torch.SymInt) -> Any:
    """Return a dynamic size as a sympy expression."""
    return size.node.expr


def example_size(size: Any) -> int | None:
    """Return the size that the example had, or None if the size depends on values."""
    return size if isinstance(size, int) else size.node.hint


def declared_ranges(size: Any) -> dict[Any, tuple[int, float]]:
    """Return the bounds of each symbol in ``size``. A symbol with no upper bound has ``inf``."""
    known = size.node.shape_env.var_to_range
    return {x: (int(known[x].lower), float(known[x].upper)) for x in expression(size).free_symbols}


def bounds(formula: Any, ranges: Mapping[Any, tuple[int, int]]) -> tuple[int, int]:
    found = bound_sympy(formula, {symbol: ValueRanges(*ends) for symbol, ends in ranges.items()})
    return int(found.lower), int(found.upper)
