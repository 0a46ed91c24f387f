"""``etx.toml`` as plain values, within the limits of docs/limits.md."""

from __future__ import annotations

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import etx

_MOST_BYTES, _MOST_LEVELS = 10_000_000, 32
# The parser's time and memory grow with the square of a dotted key's parts, so that is looked for first.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){256}""")


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise _over(path, f"{_MOST_BYTES:,} bytes in a batch file", "Split it.")
        text = raw.decode(json.detect_encoding(raw))
        if not _LONG_KEY.search(text) and _levels(content := tomllib.loads(text)) <= _MOST_LEVELS:
            return content
    except RecursionError:
        pass
    except OSError as error:
        raise etx.UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.", code="missing-file") from None
    except UnicodeError:
        raise etx.UsageError(f"{path} is not in UTF-8.", "Save it as UTF-8.", code="workbench/bad-batch-file") from None
    except ValueError as error:
        hint = "Write a path with / or in single quotes." if "\\" in text else "Correct that line."
        raise etx.UsageError(f"{path} is not valid TOML: {error}.", hint, code="workbench/bad-batch-file") from None
    raise _over(path, f"{_MOST_LEVELS} levels of nesting", "Flatten its tables and arrays.")


def _levels(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_levels, value.values() if isinstance(value, dict) else value), default=0)


def _over(path: Path, limit: str, remedy: str) -> etx.UsageError:
    return etx.UsageError(f"{path} is over the limit of {limit}.", remedy, code="over-limit")
