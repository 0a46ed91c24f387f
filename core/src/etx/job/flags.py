"""Parse the values of ``-O``, ``-R``, ``--input``, ``--dynamic`` and ``--max-drop``."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import click

from etx import limits
from etx.errors import UsageError, suggest
from etx.job.request import DynamicAxis, InputShape
from etx.spec.options import Text

_DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


def options(texts: Sequence[str], flag: str = "-O") -> dict[str, Text]:
    parsed = {}
    for text in texts:
        limits.OPTION_TEXT.check(f"{flag} {text[:20]}...", len(text))
        key, equals, value = text.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or not key:
            raise UsageError(
                f"{flag} {text} is not key=value.",
                f"Write, for example, {flag} {key or 'key'}=true.",
                code="bad-option",
            )
        if key in parsed:
            raise UsageError(
                f"The option {key} is given twice.",
                "Give it once; separate the items of a list by commas.",
                code="bad-option",
            )
        with contextlib.suppress(ValueError):  # Only the option's type decides whether it is JSON.
            limits.parse_json(f"The value of {flag} {key}", value.strip())
        parsed[key] = Text(value.strip())
    return parsed


def runner_flags(command: Any) -> Any:
    """Decorate a click command with ``--runner`` and ``-R``, which it receives as ``runner`` and ``runner_options``.

    ``runner`` is None if the flag is absent. Otherwise ``etx.get_runner(runner, **runner_options)`` returns the runner.
    """

    def parsed(context: click.Context, _: click.Parameter, texts: Sequence[str]) -> dict[str, Text]:
        if texts and not context.params.get("runner"):
            raise UsageError("-R gives an option to a runner, and none is named.", "Add --runner NAME.")
        return options(texts, "-R")

    option = click.option(
        *("-R", "--runner-option", "runner_options"),
        multiple=True,
        callback=parsed,
        metavar="KEY=VALUE",
        help="An option of the runner.",
    )
    name = click.option("--runner", is_eager=True, metavar="NAME", help="Where to run it: a name from `etx runners`.")
    return name(option(command))


def max_drops(texts: Sequence[str]) -> dict[str, float]:
    parsed: dict[str, float] = {}
    for text in texts:
        name, _, amount = (part.strip() for part in text.rpartition("="))
        if not name or not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", amount):
            raise UsageError(
                f"--max-drop {text} is not NAME=AMOUNT.",
                "Give the amount in the metric's own unit: for one point of accuracy, --max-drop accuracy=0.01.",
                code="bad-metric",
            )
        if name in parsed:
            raise UsageError(f"--max-drop {name} is given twice.", "Give it once.", code="bad-metric")
        parsed[name] = float(amount)
    return parsed


def input_shapes(texts: Sequence[str]) -> list[InputShape]:
    shapes: list[InputShape] = []
    for text in texts:
        limits.SHAPE_TEXT.check(f"--input {text[:20]}...", len(text))
        found = re.fullmatch(r"(?:([\w.]+)=)?([0-9]+(?:[xX×,][0-9]+)*)(?::(\w+))?", text.replace(" ", ""))
        sizes = tuple(map(int, re.split("[xX×,]", found[2]))) if found else ()
        if not found or 0 in sizes:
            raise UsageError(f"--input {text} is not a shape.", "Write [NAME=]1x3x224x224[:int64], with sizes from 1.")
        if found[3] and found[3] not in _DTYPES:
            raise UsageError(f"--input {text}: there is no type {found[3]}.", suggest(found[3], _DTYPES))
        if found[1] and any(shape.name == found[1] for shape in shapes):
            raise UsageError(f"--input {found[1]} is given twice.", "Give it once.")
        shapes.append(InputShape(found[1], sizes, found[3]))
    limits.check_inputs((f"--input {shape.name or ''}".strip(), shape.shape) for shape in shapes)
    return shapes


def dynamic_axes(texts: Sequence[str]) -> list[DynamicAxis]:
    axes = []
    for text in texts:
        limits.SHAPE_TEXT.check(f"--dynamic {text[:20]}...", len(text))
        found = re.fullmatch(r"([\w.]+):(-?[0-9]+)=([0-9]+)\.\.([0-9]*)", text.replace(" ", ""))
        if not found:
            raise UsageError(
                f"--dynamic {text} is not NAME:AXIS=MIN..MAX.",
                "Write, for example, --dynamic x:0=1..8.",
                code="bad-dynamic-shapes",
            )
        if not found[4]:
            raise UsageError(
                f"--dynamic {text} has no upper bound, and ExecuTorch plans memory for the largest size.",
                f"Give the bound, as in --dynamic {text}128.",
                code="bad-dynamic-shapes",
            )
        axis = DynamicAxis(found[1], int(found[2]), int(found[3]), int(found[4]))
        if not 1 <= axis.min < axis.max:
            raise UsageError(
                f"--dynamic {text} is not a range.",
                "MIN must be at least 1, and MAX larger than MIN.",
                code="bad-dynamic-shapes",
            )
        limits.AXIS.check(f"--dynamic {text}", axis.max)
        axes.append(axis)
    return axes


def check_upper_bounds(shapes: Sequence[InputShape], axes: Sequence[DynamicAxis]) -> None:
    """Check the largest size of each input that ``--input`` names. Other inputs are checked after the model loads."""
    largest = {shape.name: list(shape.shape) for shape in shapes if shape.name}
    for axis in axes:
        if -len(sizes := largest.get(axis.name, [])) <= axis.axis < len(sizes):
            sizes[axis.axis] = axis.max
    limits.check_inputs((f"Input {name} at its largest", sizes) for name, sizes in largest.items())
