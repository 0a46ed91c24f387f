"""This plugin works around the faults of torch, torchao and ExecuTorch that would reach every backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder

ETX_API = 1


@etx.hookimpl
@contextlib.contextmanager
def export_scope(plan: Plan) -> Iterator[None]:
    from etx_builtins.workarounds._compat import executorch_patches, torch_patches

    with (
        torch_patches.listing_operators_once(),
        torch_patches.tracing_any_size(),
        torch_patches.forgetting_sizes_inside_loops(),
        torch_patches.choosing_convolutions_without_guards(),
        torch_patches.remembering_affine_shapes() if plan.has_source_transform else contextlib.nullcontext(),
        executorch_patches.sorting_the_output_last(),
        executorch_patches.copying_constants_in_lists(),
        executorch_patches.lifting_constants_in_order(),
        executorch_patches.without_tracing_partitions(),
        executorch_patches.ordering_any_strides(),
    ):
        yield


@etx.hookimpl
def tracing_scope() -> contextlib.AbstractContextManager[None]:
    from etx_builtins.workarounds import sizes

    return sizes.keeping_sizes_dynamic()


@etx.hookimpl
def get_capture_rewrites() -> list[etx.CaptureRewrite]:
    from etx_builtins.workarounds import empty_tensors, integer_steps, scalars, sizes

    return [empty_tensors.REWRITE, integer_steps.REWRITE, scalars.REWRITE, sizes.REWRITE]


@etx.hookimpl
def finish_step(step: str, method: Method, plan: Plan, recorder: Recorder) -> Method | None:
    from etx_builtins.workarounds import batch_norms, strides

    if step == "trace":
        strides.flatten_sources(method.program)
    if step != "rewrite":
        return None
    return batch_norms.fold(method, plan.recipe.quantization_recipe, plan.context, recorder)


@etx.hookimpl
def finish_lowering(method: Method, manager: EdgeProgramManager) -> None:
    from etx_builtins.workarounds import cpu_kernels

    cpu_kernels.mend(manager.exported_program(method.name))


@etx.hookimpl
def edit_program(buffer: bytes) -> bytes:
    from etx_builtins.workarounds.shared_segments import share_segments

    return share_segments(buffer)
