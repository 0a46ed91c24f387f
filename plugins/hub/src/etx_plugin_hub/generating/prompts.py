"""Texts and conversations as tokens."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from tokenizers import Tokenizer

import etx
from etx_plugin_hub import limits

Message = Mapping[str, str]


def check_text(text: Any, most_tokens: int) -> None:
    if not isinstance(text, str) or not text:
        raise etx.UsageError("The prompt is empty, or not a text.", "Give some text.", code="bad-input")
    if re.search("[\ud800-\udfff]", text):
        raise etx.UsageError("The prompt is not valid UTF-8.", "Give it in UTF-8.", code="bad-input")
    if len(text) > most_tokens * limits.MOST_CHARACTERS_PER_TOKEN:
        raise too_long(f"{len(text):,} characters", most_tokens)


def too_long(length: str, context: int) -> etx.UsageError:
    return etx.UsageError(
        f"The prompt is too long: it has {length}, and the program's context is {context:,} tokens.",
        "Shorten it, or export again with a larger -M context=N.",
        code="hub/prompt-too-long",
    )


def of_conversation(messages: Sequence[Message], tokenizer: Tokenizer, settings: Mapping[str, Any]) -> list[int]:
    """Only the template writes control tokens. Where a message spells one, it is cut in two, and so stays text."""
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    spelled, cut = re.compile("|".join(map(re.escape, special)) or "(?!)"), secrets.token_hex(16)
    parted = [
        {**message, "content": spelled.sub(lambda found: found[0][0] + cut + found[0][1:], message["content"])}
        for message in messages
    ]
    parts = _rendered(parted, settings).split(cut)
    return [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False).ids]


def _rendered(messages: Sequence[Message], settings: Mapping[str, Any]) -> str:
    """transformers renders in Jinja's sandbox, in which a template reaches no Python object."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        (text,), _ = render_jinja_template(
            [messages],
            chat_template=settings["chat_template"],
            add_generation_prompt=True,
            **settings.get("special_tokens", {}),
        )
    except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        is_unsafe = isinstance(error, jinja2.exceptions.SecurityError)
        raise etx.UsageError(
            f"The model's chat template {'tried to leave its sandbox' if is_unsafe else 'failed'}: {error}".rstrip(".")
            + ".",
            "Use --raw, or correct the template and export again.",
            code="hub/bad-chat-template",
        ) from error
    return text
