"""What an app needs beside the program: the tokenizer, and the model's settings for generation."""

from __future__ import annotations

import copy
import json
from typing import Any

import etx
from etx_plugin_hub.generating.settings import APPLIED


def of_model(model: Any, tokenizer: Any, **more: Any) -> dict[str, bytes]:
    if (backend := copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))) is None:
        raise etx.UsageError(
            f"The model's {type(tokenizer).__name__} cannot be saved as a tokenizer.json.",
            "Put a tokenizer.json in the model's folder.",
            code="unsupported-model",
        )
    backend.no_truncation()
    backend.no_padding()
    settings = {name: getattr(model.generation_config, name, None) for name in APPLIED}
    settings["chat_template"] = tokenizer.get_chat_template() if tokenizer.chat_template else None
    settings["special_tokens"] = {k: str(v) for k, v in tokenizer.special_tokens_map.items() if k.endswith("_token")}
    settings = {name: value for name, value in (settings | more).items() if value is not None}
    return {"tokenizer.json": backend.to_str().encode(), "generation.json": json.dumps(settings, indent=1).encode()}


def decoder_start(model: Any) -> int:
    settings = model.generation_config
    found = (
        settings.decoder_start_token_id,
        getattr(model.config, "decoder_start_token_id", None),
        settings.bos_token_id,
    )
    if (token := next((token for token in found if token is not None), None)) is None:
        raise etx.UsageError(
            "The model does not say which token its decoder starts from.",
            "Set decoder_start_token_id in its generation_config.json.",
            code="bad-model",
        )
    return token


def speech_start(model: Any, tokenizer: Any) -> list[int | None]:
    """The start token, the language, the task, and the token that turns timestamps off. None is to be detected."""
    settings = model.generation_config
    language, task = getattr(settings, "language", None), getattr(settings, "task", None)
    tokens: list[int | None] = [decoder_start(model)]
    if language is None and task is None:
        forced = getattr(settings, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
        tokens += [token for _, token in forced or ()]
    if len(tokens) == 1 and getattr(settings, "lang_to_id", None):
        tokens.append(None)
    if language is not None:
        named = copy.deepcopy(tokenizer)
        named.set_prefix_tokens(language=language.strip("<|>"))
        tokens[1:] = named.prefix_tokens[1:2]
    if language is not None or task is not None:
        tokens.append(settings.task_to_id[task or "transcribe"])
    plain = getattr(settings, "no_timestamps_token_id", None)
    return tokens if plain in (None, tokens[-1]) else [*tokens, plain]
