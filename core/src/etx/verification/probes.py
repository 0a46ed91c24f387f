"""Inputs that are made from a sample: at the bounds of its dynamic axes, and once more."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from etx.data.samples import Sample
from etx.job.method import Method
from etx.program.signature import Axis, packed, resized


@dataclass(frozen=True)
class Probe(Sample):
    """A sample at another size, or run again. ``required`` is False where the model may refuse the size."""

    required: bool = True
    is_resized: bool = False


def probes(method: Method, sample: Sample) -> Iterator[Probe]:
    axes = {axis.name: axis for spec in method.signature.inputs for axis in spec.shape if isinstance(axis, Axis)}
    if axes:
        lowest, highest = dict.fromkeys(axes, 0), dict.fromkeys(axes, -1)
        # Each axis also goes to its top alone: two that are always equal would hide a mix-up between them.
        bounds = [lowest, highest, *(lowest | {name: -1} for name in axes if len(axes) > 1)]
        for steps in (*bounds, *method.suspect_sizes):
            tensors = []
            for spec, tensor in zip(method.signature.inputs, sample.tensors, strict=True):
                shape = [axis.sizes[steps[axis.name]] if isinstance(axis, Axis) else axis or 0 for axis in spec.shape]
                tensors.append(packed(resized(tensor, shape)))
            where = ", ".join(
                f"{spec.name} of shape {list(tensor.shape)}"
                for spec, tensor in zip(method.signature.inputs, tensors, strict=True)
                if any(isinstance(axis, Axis) for axis in spec.shape)
            )
            yield Probe(where, tensors, steps in bounds, is_resized=True)
    # State, in a buffer or in a Python attribute that tracing froze, shows only from the second call on.
    yield Probe(f"a later call with {sample.label}", sample.tensors)
