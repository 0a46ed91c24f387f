"""Compute gradients by calling autograd's nodes in order.

Autograd's own engine refuses to run in a process that was forked after any backward pass, as a pool's workers may be.
"""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etx_plugin_qualcomm import _compat


@torch.no_grad()
def backward(outputs: Sequence[tuple[Tensor, Tensor]], wanted: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Return the gradient of each tensor in ``wanted`` that has one, given pairs of an output and its gradient."""
    sources: dict[Any, list[Any]] = {}
    waiting: list[Any] = [output.grad_fn for output, _ in outputs]
    while waiting:
        if (step := waiting.pop()) not in sources:
            sources[step] = [source for source, _ in step.next_functions if source is not None]
            waiting += sources[step]
    sums: dict[tuple[Any, int], Tensor] = {}

    def add(step: Any, place: int, gradient: Tensor) -> None:
        gradient = gradient.sum_to_size(_compat.result_shapes(step)[place])
        sums[step, place] = sums[step, place] + gradient if (step, place) in sums else gradient

    for output, gradient in outputs:
        add(output.grad_fn, output.output_nr, gradient)
    kept = {(tensor.grad_fn, tensor.output_nr) for tensor in wanted.values()}
    for step in reversed(list(graphlib.TopologicalSorter(sources).static_order())):
        places = [(step, place) for place in range(len(_compat.result_shapes(step)))]
        given = [sums.get(place) if place in kept else sums.pop(place, None) for place in places]
        if sources[step] and any(item is not None for item in given):
            try:
                results = step(*given)
            except RuntimeError:  # The operator has no derivative, so nothing comes back through it.
                continue
            for (source, place), result in zip(
                step.next_functions, results if isinstance(results, tuple) else [results], strict=True
            ):
                if source is not None and result is not None:
                    add(source, place, result)
    found = {key: (tensor.grad_fn, tensor.output_nr) for key, tensor in wanted.items()}
    return {key: sums[place] for key, place in found.items() if place in sums}
