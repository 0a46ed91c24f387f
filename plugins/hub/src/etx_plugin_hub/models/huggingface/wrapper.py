"""A Hugging Face model with a plain ``forward``: named tensors in, and a dict of named tensors out."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from etx_plugin_hub.models import detectors
from etx_plugin_hub.models.huggingface.pooling import Pooling


class Wrapper(torch.nn.Module):
    """With a ``pooling``, the outputs include a ``sentence_embedding``."""

    def __init__(self, model: Any, outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.outputs = model, tuple(outputs)
        self.pooling: Pooling | None = None
        self.accepted = set(inspect.signature(model.forward).parameters)
        as_linears(model)

    def call(self, **inputs: torch.Tensor | None) -> dict[str, torch.Tensor]:
        given: dict[str, Any] = {name: value for name, value in inputs.items() if value is not None}
        result = self.model(**given, **({"use_cache": False} if "use_cache" in self.accepted else {}))
        outputs = {name: result[name] for name in self.outputs if result.get(name) is not None}
        if self.pooling:
            outputs["sentence_embedding"] = self.pooling(result["last_hidden_state"], given["attention_mask"])
        return outputs


class Text(Wrapper):
    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        return self.call(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)


class Pixels(Wrapper):
    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.call(pixel_values=pixel_values)


class Detector(Wrapper):
    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        detectors.check_batch(pixel_values)
        logits, boxes = self.call(pixel_values=pixel_values).values()
        return detectors.of_queries(logits[0], boxes[0], self.model.config.num_labels, pixel_values)


class Features(Wrapper):
    def forward(self, input_features: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.call(input_features=input_features)


class Waveform(Wrapper):
    def forward(self, input_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.call(input_values=input_values)


BY_INPUT = {"input_ids": Text, "pixel_values": Pixels, "input_features": Features, "input_values": Waveform}


def as_linears(model: torch.nn.Module) -> None:
    """GPT-2's ``Conv1D`` is a transposed linear. As an ``nn.Linear``, every backend's quantizer takes it."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(layer.weight.shape[0], layer.weight.shape[1], device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.detach().t().contiguous()), layer.bias
            model.set_submodule(name, linear)
