"""Recipe types. Field names follow ExecuTorch's, whose own types are experimental and change."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from etx.spec.context import Context
from etx.spec.records import Options


class Mode(enum.StrEnum):
    """``DEBUG`` checks the graph after each pass, and keeps every stage's graph and an ETRecord."""

    RELEASE = "release"
    DEBUG = "debug"


@dataclass
class AOQuantizationConfig:
    """A torchao configuration, and a ``filter_fn(module, name)`` for the layers it takes (default: linears)."""

    ao_base_config: Any
    filter_fn: Callable[[Any, str], bool] | None = None


@dataclass(kw_only=True)
class QuantizationRecipe:
    """How to quantize: torchao source transforms first, then PT2E ``quantizers``.

    Without ``fold_quantize``, weights stay float, each with its quantize operator, for a backend that converts
    them itself. With ``quantized_io`` the program takes and returns integers. ``remedy`` is shown when nothing in
    a model could be quantized; say there which recipe fits instead.
    """

    quantizers: Sequence[Any] | None = None
    ao_quantization_configs: Sequence[Any] | None = None
    is_qat: bool = False
    fold_quantize: bool = True
    quantized_io: bool = False
    remedy: str = ""


@dataclass(kw_only=True)
class LoweringRecipe:
    """How to reach the backend.

    ``check_ir_validity``, if set, overrides ``edge_compile_config``'s choice. With ``static_shapes``, a
    dynamic axis is refused. With ``may_fall_back``, a program of which the partitioners take nothing gets no
    warning. ``scope(context)`` gives a context manager that is held while the methods are
    lowered: use it to set and restore a backend's process-wide state.

    With ``unrolls_loops``, a loop becomes a copy of its body for each step. That is the
    default with ``static_shapes``. Otherwise the runtime loops, and each body is lowered as a program of its own.

    With ``converts_in_blocks``, layers that are alike are converted to the Edge dialect once, which is much faster for
    a deep model. The partitioners' ``ops_to_not_decompose`` then sees one layer at a time.

    Each of ``cpu_passes`` takes a program, as the partitioners have left it, and the context, and gives a program. A
    backend that is a library of kernels brings its operators in there. If it names their namespaces in
    ``kernel_libraries``, they count as delegated.
    """

    partitioners: Sequence[Any] | None = None
    edge_transform_passes: Sequence[Any] | None = None
    edge_compile_config: Any = None
    check_ir_validity: bool | None = None
    static_shapes: bool = False
    may_fall_back: bool = False
    converts_in_blocks: bool = False
    scope: Callable[[Context], AbstractContextManager[object]] | None = None
    cpu_passes: Sequence[Callable[[Any, Context], Any]] | None = None
    kernel_libraries: Sequence[str] = ()
    unrolls_loops: bool | None = None


@dataclass(kw_only=True)
class ExportRecipe:
    """Everything that decides how a model is exported. An empty one gives a program of portable kernels.

    ``min_sqnr`` replaces verification's default floor, for a backend that runs a float32 graph in less precision.
    """

    name: str | None = None
    quantization_recipe: QuantizationRecipe | None = None
    pre_edge_transform_passes: Sequence[Any] | None = None
    lowering_recipe: LoweringRecipe | None = None
    executorch_backend_config: Any = None
    mode: Mode = Mode.RELEASE
    min_sqnr: float | None = None
    # Set by get_recipe, so that a recipe which the user then edits keeps its passes and its runner.
    _origin: tuple[str, Options] | None = field(default=None, repr=False, compare=False)
    # Two points at which ExecuTorch's recipes run passes, and ours have no field.
    _after_quantization: Sequence[Any] = field(default=(), repr=False)
    _after_lowering: Sequence[Any] = field(default=(), repr=False)
