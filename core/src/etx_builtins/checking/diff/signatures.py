"""Describe how the inputs and outputs of two programs' methods differ."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from etx.program.signature import TensorSpec
from etx_builtins.checking.contents import SavedProgram


def signature_changes(old: SavedProgram, new: SavedProgram) -> Iterator[str]:
    """Yield a sentence for each difference between the signatures of the two programs."""
    for name in dict.fromkeys([*old.signatures, *new.signatures]):
        if name not in old.signatures or name not in new.signatures:
            yield f"The method {name} {'was added' if name in new.signatures else 'is gone'}."
            continue
        for side in ("inputs", "outputs"):
            pairs = itertools.zip_longest(*(getattr(saved.signatures[name], side) for saved in (old, new)))
            for index, pair in enumerate(pairs):
                before, after = (_describe(spec, side, bool(old.manifest and new.manifest)) for spec in pair)
                if side == "outputs" and "None" in before + after and not (old.manifest and new.manifest):
                    before, after = before.partition(" ")[0], after.partition(" ")[0]
                if before != after:
                    yield f"{side[:-1].title()} {index} of {name} was {before}, and is {after}.".replace("None", "?")
    if not (old.manifest or new.manifest) and old.resizable != new.resizable:
        yield "Other inputs have dynamic shapes."
    if old.shares_state != new.shares_state:
        yield f"The methods {'now' if new.shares_state else 'no longer'} share state."


def _describe(spec: TensorSpec | None, side: str, has_names: bool) -> str:
    """Describe an input or output.

    Without a manifest, names and scales are unknown, and an input has its largest shape.
    """
    if spec is None:
        return "absent"
    if not has_names:
        return f"{spec.to_json()['dtype']} {spec.largest if side == 'inputs' else list(spec.shape)}"
    held = spec.encoding
    return f"{spec.name}: {spec}" + (
        f" as {held.dtype} with scale {held.scale:.7g} and zero point {held.zero_point}" if held else ""
    )
