"""torchao's source transforms, which replace the weights of modules before capture."""

from __future__ import annotations

from typing import Any

import torch

from etx import graphs
from etx.errors import UsageError, boundary
from etx.job import Job
from etx.pipeline import keeping
from etx.recipe import AOQuantizationConfig


def _configs(job: Job) -> list[Any]:
    quantization = job.recipe.quantization_recipe
    given = (quantization.ao_quantization_configs if quantization else None) or ()
    return [
        item
        if hasattr(item, "ao_base_config")
        else AOQuantizationConfig(*(item if isinstance(item, tuple) else [item]))
        for item in given
    ]


def refuse_graph(job: Job) -> None:
    if _configs(job):
        raise UsageError(
            f"{job.context.recipe} quantizes the layers of a module, and an exported graph no longer has layers.",
            "Give the original torch.nn.Module, or choose a recipe that quantizes graphs, such as an int8 one.",
        )


def source_transform(job: Job, module: torch.nn.Module) -> None:
    if isinstance(module, torch.fx.GraphModule) and not any(
        node.op == "call_module" and "guards" not in node.name for node in module.graph.nodes
    ):
        refuse_graph(job)
    for config in _configs(job):
        from torchao.quantization import quantize_

        job.progress("Quantizing weights")
        takes = config.filter_fn or (lambda layer, name: isinstance(layer, torch.nn.Linear))
        with boundary("The recipe's layer filter failed"):
            layers = {
                name: layer
                for name, layer in module.named_modules()
                if not keeping.named([name or graphs.ROOT], job.request.keep_float) and takes(layer, name)
            }
        # One at a time, so that a failure can name its layer.
        for name, layer in layers.items():
            with boundary(
                f"The layer {name or '(model)'} could not be quantized", "Try other options or another recipe."
            ):
                quantize_(module, config.ao_base_config, lambda other, _, layer=layer: other is layer)
