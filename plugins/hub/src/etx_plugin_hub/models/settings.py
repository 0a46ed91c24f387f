"""Model options, given as ``-M key=value``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

import etx

Settings = TypeVar("Settings", bound=etx.Options)


class VisionSettings(etx.Options):
    pretrained: bool = True
    camera: bool = False
    label_column: str | None = None


def parse(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    try:
        return kind(**{key: str(value) if isinstance(value, str) else value for key, value in given.items()})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        reason = "there is no such option" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise etx.UsageError(
            f"Bad model option {problem['loc'][0]}: {reason}.",
            f"The options are: {', '.join(kind.model_fields)}.",
            code="bad-option",
        ) from None


def columns(text_column: str | None) -> list[str]:
    found = [column.strip() for column in (text_column or "").split(",") if column.strip()]
    if len(found) > 2:
        raise etx.UsageError(
            f"text_column names {len(found)} columns.", "Name one, or the two of a pair.", code="bad-option"
        )
    return found
