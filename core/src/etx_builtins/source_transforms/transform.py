"""Apply torchao's source transforms, which replace the weights of modules before capture."""

from __future__ import annotations

from typing import Any

import torch

from etx.errors import UsageError, boundary
from etx.graph import module_globs
from etx.job.recorder import Recorder
from etx.spec.context import Context
from etx.spec.recipe import AOQuantizationConfig, QuantizationRecipe
from etx.steps.environment import trim_heap


def _configs(quantization: QuantizationRecipe | None) -> list[Any]:
    given = (quantization.ao_quantization_configs if quantization else None) or ()
    return [
        item
        if hasattr(item, "ao_base_config")
        else AOQuantizationConfig(*(item if isinstance(item, tuple) else [item]))
        for item in given
    ]


def refuse_graph(recipe: QuantizationRecipe | None, context: Context) -> None:
    """Raise ``UsageError`` if the recipe has source transforms, which cannot be applied to an exported graph."""
    if _configs(recipe):
        raise UsageError(
            f"{context.recipe} quantizes the layers of a module, and an exported graph no longer has layers.",
            "Give the original torch.nn.Module, or choose a recipe that quantizes graphs, such as an int8 one.",
            code="unsupported-model",
        )


def source_transform(
    module: torch.nn.Module, recipe: QuantizationRecipe | None, context: Context, recorder: Recorder
) -> None:
    """Apply the recipe's torchao configurations to ``module``, in place."""
    if isinstance(module, torch.fx.GraphModule) and not any(
        node.op == "call_module" and "guards" not in node.name for node in module.graph.nodes
    ):
        refuse_graph(recipe, context)
    for config in _configs(recipe):
        from torchao.quantization import quantize_

        recorder.progress("Quantizing weights")
        takes = config.filter_fn or (lambda layer, name: isinstance(layer, torch.nn.Linear))
        with boundary("The recipe's layer filter failed", code="quantization-failed"):
            layers = {
                name: layer
                for name, layer in module.named_modules()
                if not module_globs.matches_any([name or module_globs.ROOT], context.keep_float) and takes(layer, name)
            }
        # Layers go one at a time, so that an error can name its layer. The largest is first, while memory is free.
        for name, layer in sorted(layers.items(), key=lambda item: -sum(map(torch.numel, item[1].parameters()))):
            with boundary(
                f"The layer {name or '(model)'} could not be quantized",
                "Try other options or another recipe.",
                code="quantization-failed",
            ):
                quantize_(module, config.ao_base_config, lambda other, _, layer=layer: other is layer)
            trim_heap()
    if _configs(recipe):
        from torchao.utils import unwrap_tensor_subclass

        unwrap_tensor_subclass(module)  # Passes can then read the integers and their scales.
