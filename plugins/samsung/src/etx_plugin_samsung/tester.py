"""The shared tester, set up for ENN."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

import etx
from etx import testing


class SamsungTester(testing.Tester):
    """Quantizes to A8W8, lowers to ENN and takes outputs from the configured device.

    ``compile_specs`` take the place of the options ``chipset`` and ``perf_mode``. With ``preview``, the same chain
    runs on the host, with no SDK.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: Any,
        compile_specs: Sequence[Any] | None = None,
        *,
        preview: bool = False,
        options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        recipe = "samsung/preview-a8w8" if preview else "samsung/enn-a8w8"
        if compile_specs and not preview:
            etx.get_recipe(recipe, **(options or {}))  # Loads the native modules, or says how to get them.
            from etx_plugin_samsung.enn.partitioner import Partitioner

            stages = {
                "to_edge_transform_and_lower": functools.partial(
                    testing.ToEdgeTransformAndLower, partitioners=[Partitioner(list(compile_specs))]
                ),
                "partition": functools.partial(testing.Partition, partitioner=Partitioner(list(compile_specs))),
            }
            arguments["stage_classes"] = stages | dict(arguments.get("stage_classes") or {})
        super().__init__(module, example_inputs, recipe, options=options, **arguments)

    def quantize(self, *stage: Any, cali_dataset: Any = None, **arguments: Any) -> Self:
        """``cali_dataset`` is ExecuTorch's name for ``calibration_samples``."""
        samples = {} if cali_dataset is None else {"calibration_samples": cali_dataset}
        return super().quantize(*stage, **samples, **arguments)
