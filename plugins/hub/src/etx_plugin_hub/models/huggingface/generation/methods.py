"""The methods of a generating program, with the arguments that ExecuTorch's runners give them."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from etx_plugin_hub.models.huggingface.generation import interface
from etx_plugin_hub.models.huggingface.generation.handlers import CrossRecorder, Step, Survey
from etx_plugin_hub.models.huggingface.generation.interface import Handler


class Decoder(torch.nn.Module):
    """``forward(tokens[1, n], position[1])`` gives the last token's logits, ``[1, vocabulary]``."""

    def __init__(self, model: Any, context: int, chunk: int) -> None:
        super().__init__()
        self.model, survey = model, Survey(context, chunk)
        self.takes_positions = interface.takes(model, "position_ids")
        self.needs_cache = not self.takes_positions
        with torch.no_grad():
            self._logits(survey, torch.zeros(1, 2, dtype=torch.long), torch.arange(2))
        self.caches, self.layout = torch.nn.ModuleList(survey.caches), survey.layout
        self.needs_cache = self.needs_cache or self._reads_position_from_cache()

    @torch.no_grad()
    def _reads_position_from_cache(self) -> bool:
        """Some layers ask the cache for the position although the model is given it, as for a temperature that rises.

        Then a cache changes the logits at the last position, and not at the first.
        """

        def is_changed(position: int) -> bool:
            found = []
            for with_cache in (True, False):
                self.needs_cache = with_cache
                found.append(self(torch.ones(1, 1, dtype=torch.long), torch.tensor([position]))["logits"])
            return not torch.equal(*found)

        try:
            return is_changed(self.layout.context - 1) and not is_changed(0)
        except (AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError):
            return False  # It takes only a cache of its own kind.

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> dict[str, torch.Tensor]:
        step = Step(self.layout, list(self.caches), position, tokens.shape[1])
        return {"logits": self._logits(step, tokens, step.positions)}

    def _logits(self, handler: Handler, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        given: dict[str, Any] = {"position_ids": positions[None]} if self.takes_positions else {}
        if self.needs_cache:
            given |= interface.cache_arguments(self.model, handler, stores=not self.takes_positions)
        else:  # With no mask, transformers would take the positions for those of several packed sequences.
            given |= {"attention_mask": torch.ones_like(tokens), "use_cache": False}
        if interface.takes(self.model, "logits_to_keep"):
            given["logits_to_keep"] = 1
        with interface.handled_by(handler):
            return self.model(input_ids=tokens, **given).logits[:, -1]


class Encoder(torch.nn.Module):
    """Its one output has each cross-attention's keys and values: ``[2 * layers * heads, length, width]``."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def encode(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        recorder, states = CrossRecorder(), self.model.get_encoder()(inputs).last_hidden_state
        _decode(self.model, recorder, torch.zeros(1, 1, dtype=torch.long), states)
        return {"encoder_output": torch.cat(recorder.cross)}


class TextEncoder(Encoder):
    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.encode(input_ids)


class SpeechEncoder(Encoder):
    def forward(self, input_features: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.encode(input_features)


class TextDecoder(torch.nn.Module):
    """``forward(token[1, 1], encoder_output, position[1])`` gives that token's logits, ``[1, vocabulary]``."""

    def __init__(self, model: Any, context: int, example: torch.Tensor) -> None:
        super().__init__()
        self.model, survey = model, Survey(context, 1)
        with torch.no_grad():
            states = model.get_encoder()(example).last_hidden_state
            _decode(model, survey, torch.zeros(1, 1, dtype=torch.long), states)
        self.caches, self.layout, self.width = torch.nn.ModuleList(survey.caches), survey.layout, states.shape[-1]

    def forward(
        self, token: torch.Tensor, encoder_output: torch.Tensor, position: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        step = Step(self.layout, list(self.caches), position, 1, encoder_output)
        # Nothing reads the keys and values that the model computes from these states.
        return {"logits": _decode(self.model, step, token, torch.zeros(1, 1, self.width))}


def _decode(model: Any, handler: Handler, token: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    given = interface.cache_arguments(model, handler)
    with interface.handled_by(handler):
        return model(encoder_outputs=BaseModelOutput(states), decoder_input_ids=token, **given).logits[:, -1]
