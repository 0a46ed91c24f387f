"""ImageNet's folders are named after WordNet's ids, which a model's own labels lack."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence


def class_of(label: str | None, names: Sequence[str]) -> str | int | None:
    """The number of the class with this id, for a model of ImageNet's classes. Any other label is left as it is."""
    is_imagenet = len(names) == 1000 and names[0].startswith("tench") and names[-1].startswith("toilet")
    return _numbers().get(label, label) if is_imagenet and label and re.fullmatch(r"n[0-9]{8}", label) else label


@functools.cache
def _numbers() -> dict[str, int]:
    import timm

    return {name: number for number, name in enumerate(timm.data.ImageNetInfo().label_names())}
