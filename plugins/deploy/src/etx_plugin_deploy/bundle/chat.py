"""Collect what an app must know to talk to a program that generates text."""

from __future__ import annotations

import datetime
import json
import secrets
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import pydantic

import etx
from etx_plugin_deploy.bundle import description, names
from etx_plugin_deploy.bundle.description import Description, Method

# The keys of generation.json that choose no greedy token: etx's own, and those for sampling.
_OTHER_KEYS = {"chat_template", "special_tokens", "max_rewind"}
_OTHER_KEYS |= {"top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_MOST_GUESSES = 7
_OFF = {"repetition_penalty": 1, "encoder_repetition_penalty": 1}
# The members of `etx::Settings` in templates/cpp/choice.h, with their types in Python.
IN_CPP: Mapping[str, Any] = {
    "sequence_bias": list[tuple[list[int], float]],
    **dict.fromkeys(("encoder_repetition_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), int),
    **dict.fromkeys(("max_length", "max_new_tokens", "forced_bos_token_id"), int),
    "bad_words_ids": list[list[int]],
    "forced_eos_token_id": list[int] | int,
    "remove_invalid_values": bool,
    "exponential_decay_length_penalty": tuple[int, float],
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), list[int]),
    "stop_strings": list[str] | str,
}


@dataclass(frozen=True)
class Chat:
    """A chat describes how to prompt a program and when to stop.

    ``around`` is the text that the chat template puts before and after one message, or None without a template.
    ``settings`` are the model's settings that the app applies, as C++ values. ``controls`` are the control tokens with
    their text. They are listed only if the model has stop strings, which may match them.
    ``most_guesses`` is how many guessed tokens one call may check, which is 0 unless the program can.
    """

    method: Method
    context: int
    ends: Sequence[int]
    around: tuple[str, str] | None
    tokenizer: bytes
    settings: Mapping[str, str]
    controls: Sequence[tuple[int, str]]
    ignored_settings: Sequence[str]
    most_guesses: int = 0


def of(model: Description, applied: Collection[str]) -> Chat | None:
    """Return the chat of a program that takes tokens and a position and has a tokenizer, and otherwise None.

    ``applied`` names the settings that the app can apply. A warning names the model's other settings.
    """
    constants, files = model.manifest.get("constant_methods") or {}, model.result.files
    method, *others = model.methods
    if others or method.name != model.manifest.get("logits_method") or "tokenizer.json" not in files:
        return None
    dtypes = [item.dtype for item in (*method.inputs, *method.outputs[:1])]
    if dtypes != ["int64", "int64", "float32"] or "get_max_context_len" not in constants:
        return None
    settings, ends = json.loads(files.get("generation.json", b"{}")), constants.get("get_eos_ids", [])
    used = {name: value for name, value in settings.items() if name not in _OTHER_KEYS and _is_on(name, value)}
    context = int(constants["get_max_context_len"])
    unreached = {name for name in ("max_length", "max_new_tokens") if used.get(name, 0) >= context}
    if ignored := sorted(set(used).difference(applied, unreached)):
        description.warn(
            f"The bundle's chat does not apply the model's {', '.join(ignored)}, so its text can differ from that "
            "of etx generate. A C++ bundle applies every setting that etx exports from a generation_config.json.",
            code="deploy/settings-ignored",
        )
    added = json.loads(files["tokenizer.json"])["added_tokens"] if "stop_strings" in used else ()
    takes_guesses = (model.manifest.get("pass_results") or {}).get("common/guesses") == "changed"
    return Chat(
        method,
        context,
        list(map(int, ends if isinstance(ends, list) else [ends])),
        _around(settings) if "chat_template" in settings else None,
        files["tokenizer.json"],
        in_cpp({name: used[name] for name in applied if name in used}),
        [(token["id"], token["content"]) for token in added if token["special"]],
        ignored,
        min(int(settings.get("max_rewind", 0)), _MOST_GUESSES) if takes_guesses else 0,
    )


def in_cpp(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return each setting as a C++ expression."""
    found = {name: _literal(_checked(name, value, IN_CPP[name])) for name, value in settings.items()}
    return {name: f"decltype(settings.{name})" * value.startswith("{") + value for name, value in found.items()}


def _is_on(name: str, value: Any) -> bool:
    if name in ("forced_bos_token_id", "forced_eos_token_id", "min_new_tokens"):  # For these, 0 means something.
        return value is not None
    return bool(value) and value != _OFF.get(name)


def _checked(name: str, value: Any, kind: Any) -> Any:
    """Validate a setting. Where several values are allowed, a single one becomes a list."""
    try:
        checked = pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError:
        raise etx.UsageError(
            f"The {name} in the program's generation.json is wrong.",
            "Correct it, and export again.",
            code="deploy/cannot-bundle",
        ) from None
    return [checked] if isinstance(kind, types.UnionType) and not isinstance(checked, list) else checked


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{{{', '.join(map(_literal, value))}}}"
    if isinstance(value, str):
        return f"std::string({names.c_string(value)})"
    return json.dumps(value).replace("Infinity", "INFINITY").replace("NaN", "NAN")


def _around(settings: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the text that the chat template puts before and after one message, or None if the template fails.

    The template runs as transformers runs it: in Jinja's sandbox, with the same settings and functions.
    """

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
