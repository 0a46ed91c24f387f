"""This module holds what ExecuTorch's suite expects of a tester beyond its public methods.

Its list of flows is replaced for good, so only the process that etx starts for the suite may choose a flow.
"""

from __future__ import annotations

import functools
import types
from typing import Any, Self

import pytest
from executorch.backends.test.suite import flow

import etx
from etx import testing


class _Tester(testing.Tester):
    cur = "last"

    @property
    def stages(self) -> dict[str, Any]:
        return {self.cur: types.SimpleNamespace(graph_module=self.get_artifact().exported_program().graph_module)}

    def _get_default_stage(self, _kind: Any, dynamic_shapes: Any) -> testing.Stage:
        return testing.Export(dynamic_shapes)

    def export(self, *stage: Any, **arguments: Any) -> Self:
        """The suite would count a failure here as a skip."""
        try:
            return super().export(*stage, **arguments)
        except etx.EtxError as error:
            pytest.fail(str(error), pytrace=False)

    def quantize(self, *stage: Any, **arguments: Any) -> Self:
        return super().quantize()

    def run_method_and_compare_outputs(self, *, inputs: Any, atol: float, rtol: float, **_: Any) -> Self:  # type: ignore[override]
        return super().run_method_and_compare_outputs(inputs=inputs, atol=atol, rtol=rtol)


def use_recipe(recipe: str) -> str:
    quantize = etx.get_recipe(recipe).quantization_recipe is not None
    return _use(flow.TestFlow("etx", "etx", functools.partial(_Tester, recipe=recipe), quantize))


def use_flow(name: str) -> str:
    flows = flow.all_flows()
    if name not in flows:
        raise pytest.UsageError(f"ExecuTorch has no flow {name}; it has {', '.join(flows)}.")
    return _use(flows[name])


def _use(only: Any) -> str:
    flow.all_flows = lambda: {only.name: only}
    return str(only.name)
