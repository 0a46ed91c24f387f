"""The Acme backend for etx. Listings import this module, so torch is imported only inside the hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

import etx

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from etx.graph import PassResult

ETX_API = 1


class Options(etx.Options):
    max_elements: int = Field(default=1_000_000, gt=0, description="Larger tensors stay on the CPU.")


@etx.hookimpl
def get_supported_recipes() -> list[etx.RecipeSpec]:
    # `etx passes` lists the other shared ones.
    passes = ("common/complex", "common/missing-kernels", "common/batch-norm", "acme/tidy")
    return [etx.RecipeSpec(name="fp32", summary="Acme, float32", options=Options, passes=passes)]


@etx.hookimpl
def create_recipe(name: str, options: Options) -> etx.ExportRecipe:
    from etx_plugin_acme.partitioner import AcmePartitioner

    lowering = etx.LoweringRecipe(partitioners=[AcmePartitioner(options.max_elements)], static_shapes=True)
    return etx.ExportRecipe(lowering_recipe=lowering)


@etx.hookimpl
def get_supported_passes() -> list[etx.PassSpec]:
    return [etx.PassSpec(name="tidy", summary="Drop casts that change nothing", stage="aten")]


@etx.hookimpl
def transform_graph(name: str, program: ExportedProgram, context: etx.Context) -> PassResult:
    from etx_plugin_acme.tidy import tidy

    return tidy(program, context)


@etx.hookimpl
def create_runner() -> etx.Runner:
    from etx_plugin_acme.simulator import load

    return etx.simulator("acme-simulator", {"AcmeBackend": load})


from etx_plugin_acme.measuring import *  # noqa: E402, F403
from etx_plugin_acme.tools import *  # noqa: E402, F403
