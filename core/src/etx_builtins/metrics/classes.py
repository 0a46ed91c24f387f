"""Match a label, as a person wrote it, to one of the model's classes."""

from __future__ import annotations

import collections
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch

from etx.errors import UsageError, suggest
from etx.spec.context import Context

_MOST_LISTED = 12


class Classes:
    """The classes of a model, and the ways in which a label may name one.

    A label is a class's name in upper or lower case, one of the comma-separated parts of a name, or else the class's
    number.
    """

    def __init__(self, names: Sequence[str], count: int, context: Context) -> None:
        if names and len(names) != count:
            raise UsageError(
                f"The model has {len(names)} class names, and its output has {count} classes.",
                "Give one name for each class, in the output's order.",
                code="bad-labels",
            )
        self._names, self._count, self._context = list(map(str, names)), count, context
        self._tables: list[dict[str, set[int]]] = [collections.defaultdict(set) for _ in range(3)]
        for index, name in enumerate(self._names):
            self._tables[0][name].add(index)
            self._tables[1][_normalize(name)].add(index)
            for part in name.split(","):
                self._tables[2][_normalize(part)].add(index)

    def numbers(self, label: Any) -> torch.Tensor:
        """Return the class numbers of a label or an array of labels. In an array, -100 marks an element to ignore."""
        if isinstance(label, list):
            return torch.cat([self.numbers(item) for item in label])
        if not isinstance(label, torch.Tensor) or label.numel() == 1:
            return torch.tensor([self._number(label.item() if isinstance(label, torch.Tensor) else label)])
        for value in label[label != -100].unique().tolist():
            self._number(value)
        return label.long().flatten()

    def _number(self, label: Any) -> int:
        label = label.decode(errors="replace") if isinstance(label, bytes) else label
        if isinstance(label, str):
            return self._number_by_name(label)
        if not isinstance(label, numbers.Real) or label not in range(self._count):
            raise UsageError(
                f"The label {label} is no class of the model.",
                f"Its {self._count} classes are numbered from 0 to {self._count - 1}.",
                code="bad-labels",
            )
        return int(float(label))

    def _number_by_name(self, label: str) -> int:
        keys = (label, _normalize(label), _normalize(label))
        found = next((table[key] for table, key in zip(self._tables, keys, strict=True) if key in table), set())
        if len(found) == 1:
            return next(iter(found))
        if found:
            both = " or ".join(f"{index} ({self._names[index]})" for index in sorted(found))
            raise UsageError(f"The label {label} could be class {both}.", "Give its number.", code="bad-labels")
        # Spreadsheets and pandas write 1 as 1.0 or 1,00, and NumPy as 1.000e+00. But 1.000 may be a thousand.
        if re.fullmatch(r"[-+]?[0-9]{1,15}([.,]00?|\.[0-9]+[eE]\+?[0-9]{1,2})?", label.strip()):
            value = float(label.replace(",", "."))
            if (digits := f"{value:.0f}") != label and value.is_integer() and digits in self._tables[0]:
                return self._number_by_name(digits)
            if not any(name.strip().isdecimal() for name in self._names):
                number = self._number(int(value) if value.is_integer() else value)
                if self._names:
                    self._context.note(f"Labels that are numbers count the classes from 0, which is {self._names[0]}.")
                return number
        if not self._names:
            raise UsageError(
                f"The label {label} is a name, and the model has no names for its classes.",
                "Return etx.Model(..., class_names=[...]) from the factory, or give the classes' numbers.",
                code="bad-labels",
            )
        listed = f"Its labels are: {', '.join(self._names[:_MOST_LISTED])}{', ...' * (self._count > _MOST_LISTED)}."
        remedy = listed if self._count <= _MOST_LISTED else suggest(_normalize(label), self._tables[2], listed)
        raise UsageError(f"The label {label} is not one of the model's.", remedy, code="bad-labels")


def _normalize(name: str) -> str:
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
