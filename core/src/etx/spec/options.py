"""Validate the options of a recipe or a runner, and describe them for listings."""

from __future__ import annotations

import contextlib
import json
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import pydantic
import pydantic_core

from etx.errors import UsageError, boundary, suggest
from etx.spec.records import Options


class Text(str):
    """An option's value as typed on the command line. It is converted once the option's type is known."""


def parse_options(owner: str, model: type[Options], given: Mapping[str, Any], listing: str = "recipes") -> Options:
    """Validate the options given to ``owner``, a recipe or a runner. Errors point to the command ``etx LISTING``."""
    fields = model.model_fields
    values = {}
    for key, value in given.items():
        if key not in fields:
            remedy = suggest(key, fields) if fields else "It takes no options."
            raise UsageError(f"{owner} has no option {key}.", remedy, code="bad-option")
        # pydantic would read True as 1.
        if isinstance(value, bool) and fields[key].annotation in (int, float, int | None, float | None):
            raise UsageError(
                f"Bad option for {owner}: {key}={value}: expected a number.",
                _option_help(f"{listing} {owner}", model, key),
                code="bad-option",
            )
        values[key] = _parse_text(value, fields[key].annotation) if isinstance(value, Text) else value
    with boundary(f"The options of {owner} could not be checked", kind=UsageError, code="bad-option"):
        try:
            return model(**values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0]) if problem["loc"] else ""
            subject = f"{key}={given[key]}: " if key in given else f"{key}: " if key else ""
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
            raise UsageError(
                f"Bad option for {owner}: {subject}{reason}.",
                _option_help(f"{listing} {owner}", model, key),
                code="bad-option",
            ) from None


def _option_help(listing: str, model: type[Options], key: str) -> str:
    description = model.model_fields[key].description if key in model.model_fields else None
    return f"{key}: {description}" if description else f"`etx {listing}` lists the options."


def _parse_text(text: str, annotation: Any) -> Any:
    """Convert ``text`` to the first form that the option's type accepts: a string, JSON, or a comma-separated list."""
    readings: list[Any] = [str(text)]
    with contextlib.suppress(ValueError):
        readings.append(json.loads(text))
    readings.append([item.strip() for item in text.split(",") if item.strip()])
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(annotation)
    for reading in readings:
        if isinstance(reading, bool) and annotation in (int, float, int | None, float | None):
            continue
        try:
            adapter.validate_python(reading)
        except pydantic.ValidationError:
            continue
        return reading
    return str(text)


def describe_options(model: type[Options]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": _type_name(field.annotation),
            "required": field.is_required(),
            "default": None if field.is_required() else _to_json(field.get_default(call_default_factory=True)),
            "description": field.description or "",
        }
        for name, field in model.model_fields.items()
    ]


def _type_name(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return " | ".join(map(str, arguments))
    if origin is typing.Annotated:
        return _type_name(arguments[0])
    if origin in (tuple, list) and arguments:
        return f"list of {_type_name(arguments[0])}"
    if (arguments and not isinstance(origin, type)) or type(None) in arguments:
        return " | ".join(_type_name(argument) for argument in arguments if argument is not type(None))
    return getattr(annotation, "__name__", str(annotation))


def options_to_json(options: Options) -> dict[str, Any]:
    """Return the options as the manifest stores them. An absolute path is reduced to its last component."""
    return {key: _to_json(value) for key, value in options.model_dump().items()}


def _to_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, str | PurePath) and PurePath(value).is_absolute():
        return PurePath(value).name
    return pydantic_core.to_jsonable_python(value, fallback=str, inf_nan_mode="strings")
