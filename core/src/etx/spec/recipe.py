"""These classes make up a recipe. Their fields follow ExecuTorch's own, which are experimental and may change."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from etx.spec.context import Context
from etx.spec.records import Options


class Mode(enum.StrEnum):
    """The mode of an export. ``DEBUG`` checks the graph after each pass, and keeps every graph and an ETRecord."""

    RELEASE = "release"
    DEBUG = "debug"


@dataclass
class AOQuantizationConfig:
    """A torchao configuration. ``filter_fn(module, name)`` selects its layers; by default those are the linears."""

    ao_base_config: Any
    filter_fn: Callable[[Any, str], bool] | None = None


@dataclass(kw_only=True)
class QuantizationRecipe:
    """The part of a recipe that says how to quantize.

    - ``ao_quantization_configs`` are torchao source transforms. They run first, and the PT2E ``quantizers`` follow.
    - ``is_qat`` asks for quantization-aware training.
    - ``fold_quantize=False`` keeps each weight as a float with a quantize operator, for a backend that converts it.
    - ``quantized_io`` makes the program take and return integers.
    - ``remedy`` is shown when nothing in a model could be quantized. Say there which recipe fits instead.
    """

    quantizers: Sequence[Any] | None = None
    ao_quantization_configs: Sequence[Any] | None = None
    is_qat: bool = False
    fold_quantize: bool = True
    quantized_io: bool = False
    remedy: str = ""


@dataclass(kw_only=True)
class LoweringRecipe:
    """The part of a recipe that says how to lower a graph to the backend.

    - ``partitioners``, ``edge_transform_passes`` and ``edge_compile_config`` are as in ExecuTorch.
    - ``check_ir_validity``, if set, overrides the same setting of ``edge_compile_config``.
    - ``static_shapes`` makes a dynamic axis an error.
    - ``may_fall_back`` turns off the warning for a program in which the partitioners delegate nothing.
    - ``converts_in_blocks`` converts identical layers to the Edge dialect only once, which is much faster for a deep
      model. The partitioners' ``ops_to_not_decompose`` then sees one layer at a time.
    - ``scope(context)`` returns a context manager that is active while the methods are lowered. Use it to set and
      restore a backend's process-wide state.
    - ``cpu_passes`` run after the partitioners. Each takes a program and the context, and returns a program. A backend
      that is a library of kernels inserts its operators here.
    - ``kernel_libraries`` names the namespaces of such operators, which then count as delegated.
    - ``unrolls_loops`` replaces a loop with one copy of its body per step, and defaults to ``static_shapes``. Without
      it, the runtime loops, and each body is lowered as a separate program.
    - ``suggests_cpu_recipe`` has the summary suggest ``--cpu-recipe`` if much of the work stays on portable kernels.
      Give the name of the recipe that suits your device's CPU, or False if none would help.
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
    suggests_cpu_recipe: str | bool = True


@dataclass(kw_only=True)
class ExportRecipe:
    """A recipe holds everything that decides how a model is exported. An empty recipe uses only portable kernels.

    ``min_sqnr`` replaces verification's default floor, for a backend that runs a float32 graph in less precision.
    """

    name: str | None = None
    quantization_recipe: QuantizationRecipe | None = None
    pre_edge_transform_passes: Sequence[Any] | None = None
    lowering_recipe: LoweringRecipe | None = None
    executorch_backend_config: Any = None
    mode: Mode = Mode.RELEASE
    min_sqnr: float | None = None
    # get_recipe sets this, so that a recipe which the user then edits keeps its passes and its runner.
    _origin: tuple[str, Options] | None = field(default=None, repr=False, compare=False)
    # These hold the passes of a converted ExecuTorch recipe that run at points for which etx has no public field.
    _after_quantization: Sequence[Any] = field(default=(), repr=False)
    _after_lowering: Sequence[Any] = field(default=(), repr=False)
