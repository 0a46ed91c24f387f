"""Read a size in bytes as people write it."""

from __future__ import annotations

import contextlib
import re

import pydantic

from etx.errors import UsageError


def parse_size(text: str | int) -> int:
    """Return the number of bytes in a text such as ``500kB``, ``2 GiB`` or ``4096``, or raise ``UsageError``."""
    if re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*[A-Za-z]*\s*", str(text)):  # pydantic would stop reading at a separator.
        with contextlib.suppress(pydantic.ValidationError):
            return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(str(text)))
    raise UsageError(f"{text} is not a size.", "Write bytes without separators, or as in 500kB, 24MB or 2GiB.")
