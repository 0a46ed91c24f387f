"""What an app must know to talk to a program that generates text."""

from __future__ import annotations

import datetime
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from etx_plugin_deploy.bundle import description
from etx_plugin_deploy.bundle.description import Description, Method

_NOT_APPLIED = {"no_repeat_ngram_size", "min_length", "min_new_tokens", "bad_words_ids", "begin_suppress_tokens"}
_NOT_APPLIED |= {"forced_bos_token_id", "forced_eos_token_id"}


@dataclass(frozen=True)
class Chat:
    """``around`` is what the chat template puts before and after one message, if there is a template."""

    method: Method
    context: int
    ends: Sequence[int]
    around: tuple[str, str] | None
    tokenizer: bytes
    penalty: float
    suppressed: Sequence[int]
    ignored_settings: Sequence[str]


def of(model: Description) -> Chat | None:
    """None unless the program takes tokens and a position, and has a tokenizer."""
    constants, files = model.manifest.get("constant_methods") or {}, model.result.files
    method, *others = model.methods
    if others or method.name != model.manifest.get("logits_method") or "tokenizer.json" not in files:
        return None
    types = [item.dtype for item in (*method.inputs, *method.outputs[:1])]
    if types != ["int64", "int64", "float32"] or "get_max_context_len" not in constants:
        return None
    settings, ends = json.loads(files.get("generation.json", b"{}")), constants.get("get_eos_ids", [])
    return Chat(
        method,
        int(constants["get_max_context_len"]),
        list(map(int, ends if isinstance(ends, list) else [ends])),
        _around(settings) if "chat_template" in settings else None,
        files["tokenizer.json"],
        float(settings.get("repetition_penalty", 1)),
        list(map(int, settings.get("suppress_tokens", ()))),
        sorted(name for name in _NOT_APPLIED if settings.get(name)),
    )


def _around(settings: Mapping[str, Any]) -> tuple[str, str] | None:
    """With the settings and the functions that transformers gives a template, and like it in Jinja's sandbox."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.date.today().strftime}
    mark = secrets.token_hex(16)
    try:
        text = sandbox.from_string(settings["chat_template"]).render(
            messages=[{"role": "user", "content": mark}],
            add_generation_prompt=True,
            **settings.get("special_tokens", {}),
        )
        before, after = text.split(mark)
    except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        description.warn(
            f"The chat template failed ({error}), so the app continues its prompt as it is.", code="deploy/no-chat"
        )
        return None
    return before, after
