"""Read the calls of a saved program from a file of inputs, without its model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from etx.data import samples
from etx.data.sequences import BoundCall
from etx.errors import UsageError
from etx.program.signature import Signature
from etx.runtime.program import choose_method
from etx.spec.context import Context
from etx.spec.records import Model
from etx_builtins.arrays import files, layout


def from_file(
    path: Path, signatures: Mapping[str, Signature], has_names: bool, warn: Callable[[str], None], most: int | None
) -> list[BoundCall]:
    """Return at most ``most`` calls from ``path``, which is a file of arrays or a folder of such files.

    The calls go to the method whose inputs the file names, or else to the default method.
    """
    is_single = not path.is_dir() and path.suffix.lower() != ".pt"
    held = set(_arrays(path)) if is_single else set()
    fitting = [name for name, item in signatures.items() if item.inputs and {s.name for s in item.inputs} <= held]
    name = fitting[0] if fitting and "forward" not in fitting else choose_method(signatures, None)
    signature, context = signatures[name], Context()
    source: Any = path if has_names or not is_single else plan(path, signature, has_names, warn).samples()
    samples.check_source("given", source)
    found = list(itertools.islice(samples.stream("given", source, signature, Model(None), context), most))
    for message in context.warnings:
        warn(message)
    return [BoundCall(sample.label, name, sample.tensors) for sample in found]


def plan(path: Path, signature: Signature, has_names: bool, warn: Callable[[str], None]) -> layout.Layout:
    """Return how the file divides into samples. If the program has no input names, arrays may match by position."""
    named = _arrays(path)
    if not has_names and not any(spec.name in named for spec in signature.inputs):
        named = dict(enumerate(named.values()))  # The file's order decides.
    return layout.plan(path, named, signature.inputs, warn)


def _arrays(path: Path) -> files.Arrays:
    if not path.is_file():
        raise UsageError(f"The file {path} does not exist.", "Check the path.", code="missing-file")
    if path.suffix.lower() not in files.SUFFIXES:
        raise UsageError(
            f"{path} is not a file of arrays.", f"Give one of: {', '.join(files.SUFFIXES)}.", code="bad-input"
        )
    groups = files.open_arrays(path)
    if len(groups) != 1:
        raise UsageError(
            f"{path} holds a list of {len(groups)} samples.",
            "Stack them into one array for each input.",
            code="bad-input",
        )
    return groups[0]
