"""Work out how a file's arrays divide into samples of a method's inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from etx.errors import UsageError
from etx.program.signature import Axis, TensorSpec
from etx_builtins.arrays.files import Array, Arrays

Arrangement = Literal["whole", "stacked", "joined", "unbatched"]


@dataclass(frozen=True)
class Layout:
    """How the array of each input divides into samples.

    An array is one sample (``whole``), one sample without its batch dimension (``unbatched``), samples along an extra
    first dimension (``stacked``), or samples concatenated along the batch dimension (``joined``). ``rows`` says how
    many entries of a joined array make one sample.
    """

    arrays: Sequence[Array]
    arrangements: Sequence[Arrangement]
    rows: Sequence[int]

    def samples(self) -> Iterator[list[torch.Tensor]]:
        """Return an iterator over the samples. The last sample of a joined array may have fewer rows."""
        streams = [_stream(*column) for column in zip(self.arrays, self.arrangements, self.rows, strict=True)]
        return (list(sample) for sample in zip(*streams, strict=True))


def _stream(array: Array, how: Arrangement, rows: int) -> Iterator[torch.Tensor]:
    if how == "stacked":
        return (chunk[0] for chunk in array.chunks(1))
    if how == "joined":
        return array.chunks(rows)
    return iter([array.whole() if how == "whole" else array.whole()[None]])


def plan(
    path: Path, arrays: Arrays, inputs: Sequence[TensorSpec], warn: Callable[[str], None], batch: int | None = None
) -> Layout:
    """Match ``arrays`` to ``inputs``, and return how they divide into samples.

    A dynamic batch dimension gets the smallest size that holds ``batch`` rows. Without ``batch``, it gets its largest
    size.
    """
    keys: list[str | int] = []
    for position, spec in enumerate(inputs):
        if spec.name not in arrays and position not in arrays:
            held = ", ".join(key if isinstance(key, str) else "an unnamed array" for key in arrays) or "no arrays"
            raise UsageError(
                f"{path} has no array for input {spec.name} ({spec}); it holds {held}.",
                f"Key the arrays by input name: {', '.join(spec.name for spec in inputs)}.",
                code="bad-samples",
            )
        keys.append(spec.name if spec.name in arrays else position)
    if unused := [str(key) for key in arrays if key not in keys]:
        warn(f"The model has no input for {', '.join(unused)} in the samples, which is ignored.")
    chosen = [arrays[key] for key in keys]
    cuts = [_divide(path, array, spec, batch) for array, spec in zip(chosen, inputs, strict=True)]
    counts = {spec.name: count for spec, (_, _, count) in zip(inputs, cuts, strict=True)}
    if len(set(counts.values())) > 1 and batch is not None:
        return plan(path, arrays, inputs, warn)  # Only some inputs have a batch dimension.
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} of {name}" for name, count in counts.items())
        raise UsageError(
            f"{path} holds different numbers of samples: {found}.", "Give each input as many.", code="bad-samples"
        )
    return Layout(chosen, [how for how, _, _ in cuts], [rows for _, rows, _ in cuts])


def _divide(path: Path, array: Array, spec: TensorSpec, batch: int | None) -> tuple[Arrangement, int, int]:
    """Return how the array divides into samples, the rows in one sample, and the number of samples."""
    shape, first = array.shape, spec.shape[0] if spec.shape else None
    if shape and shape[0] == 0:
        raise UsageError(
            f"{path} is empty: it holds no sample of input {spec.name}.",
            "Give at least one sample.",
            code="bad-samples",
        )
    if shape and spec.fits(shape[1:]):
        return "stacked", 1, shape[0]
    rows = first or 1
    if isinstance(rows, Axis):
        rows = next((size for size in rows.sizes if size >= batch), rows.max) if batch else rows.max
    # An array that fits the input as it is counts as one sample, since its first dimension may be a length.
    if spec.fits(shape):
        return "whole", 1, 1
    if shape and spec.fits((rows, *shape[1:])):
        return "joined", rows, -(-shape[0] // rows)
    if spec.fits((1, *shape)):
        return "unbatched", 1, 1
    raise UsageError(
        f"{path} holds input {spec.name} with shape {list(shape)}, but the model takes {spec}.",
        "Stack samples of that shape on a new first axis, or join them along the batch axis.",
        code="bad-samples",
    )
