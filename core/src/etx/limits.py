"""These are the limits of docs/limits.md. Each is checked before the memory or time that it guards is spent."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etx.errors import UsageError


@dataclass(frozen=True)
class Limit:
    """A limit allows at most ``most`` of ``what``. Its ``remedy`` is shown when the limit is exceeded."""

    most: int
    what: str
    remedy: str

    def check(self, subject: str, found: int) -> None:
        if found > self.most:
            raise self.error(subject)

    def error(self, subject: str) -> UsageError:
        return UsageError(f"{subject} is over the limit of {self.most:,} {self.what}.", self.remedy, code="over-limit")


_SMALLER = "Give a smaller shape or upper bound: ExecuTorch plans memory for the largest size."
_RESTORE = "It is not as etx wrote it. Restore it or export again."

INPUT = Limit(250_000_000, "elements in one input", _SMALLER)
ALL_INPUTS = Limit(2_000_000_000, "elements in all inputs of a call", _SMALLER)
RANK = Limit(32, "axes in one input", "Join some axes, and reshape inside the model.")
AXIS = Limit(20_000_000, "for the upper bound of a dynamic axis", _SMALLER)
ARRAY = Limit(100_000_000_000, "elements in one array of a file", "If the file is not damaged, split it.")
COLUMN_MAJOR_ARRAY = Limit(1_000_000_000, "elements in a column-major array", "Save numpy.ascontiguousarray of it.")
NESTING = Limit(32, "levels of nesting", "Flatten it, and see that it does not contain itself.")
LOOP_STEPS = Limit(100_000, "steps in the bound of a loop", "Give it a lower bound: the program runs all of them.")
SHAPE_TEXT = Limit(1_000, "characters in a shape or a range", "Check what was pasted.")
OPTION_TEXT = Limit(100_000, "characters in an option", "Check what was pasted.")
MANIFEST_BYTES = Limit(50_000_000, "bytes in a manifest", _RESTORE)
# A dict in a method's inputs takes three levels of JSON.
MANIFEST_NESTING = Limit(128, "levels of nesting in a manifest", _RESTORE)


def check_input(subject: str, shape: Sequence[int]) -> None:
    if len(shape) > RANK.most:
        raise RANK.error(subject)
    if math.prod(shape) > INPUT.most:
        raise INPUT.error(f"{subject}, of shape {list(shape)},")


def check_inputs(shapes: Iterable[tuple[str, Sequence[int]]]) -> None:
    """Check the sizes of one call's inputs. Each shape is paired with the name that an error should use for it."""
    total = 0
    for subject, shape in shapes:
        check_input(subject, shape)
        total += math.prod(shape)
    ALL_INPUTS.check(f"The total of {total:,}", total)


def check_nesting(subject: str, value: Any, limit: Limit = NESTING) -> None:
    """Check how deeply dicts, lists and tuples are nested. This does not recurse, so no depth overflows the stack."""
    level = [value]
    for _ in range(limit.most + 1):
        nested = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}.values()
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, Mapping) else item)]
    raise limit.error(subject)


def parse_json(subject: str, text: str | bytes, limit: Limit = NESTING) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise limit.error(subject) from None
    check_nesting(subject, value, limit)
    return value
