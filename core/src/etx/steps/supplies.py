"""Make a method's samples and float weights available to its passes, through the context."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from etx.graph.control_flow import all_calls
from etx.graph.nodes import op_name
from etx.job.method import Method
from etx.job.recorder import Recorder
from etx.job.selection import Selection
from etx.spec.context import Context, PassInputs


@contextlib.contextmanager
def supplied(
    method: Method, selection: Selection, context: Context, recorder: Recorder, weights: Sequence[torch.Tensor] = ()
) -> Iterator[None]:
    """Give the context this method's data during the block. ``method`` is from before etx's PT2E quantization."""
    group = method.group

    def samples() -> Iterator[tuple[torch.Tensor, ...]]:
        for number, sample in enumerate(selection.for_passes(method)):
            if number == 1 and selection.verifies_on_what_passes_see(method):  # Passes fit nothing to one sample.
                context.note(
                    "Passes saw the samples that the program is verified on, so it may do worse on others. "
                    "Give some with --eval."
                )
            yield tuple(sample.tensors)

    context._supplies = PassInputs(samples, weights, recorder.advance, tuple(method.example))
    context.shares_tensors = method.name in group.sharing_layers or bool(group.shared.get(method.name))
    context.came_quantized = any(
        op_name(node).startswith("quantized_decomposed.") for node in all_calls(method.program)
    )
    context.methods = tuple(group.signatures)
    try:
        yield
    finally:
        context._supplies, context.shares_tensors = PassInputs(), False


def float_weights(method: Method) -> list[torch.Tensor]:
    """Return the float weights of the graph before PT2E, and those of the original module.

    The module's weights are included because a source transform has already quantized the graph's before capture.
    """
    program = method.program
    found = (*program.state_dict.values(), *program.constants.values(), *method.model.module.parameters())
    plain = (value for value in found if type(value) in (torch.Tensor, torch.nn.Parameter))
    return [value.detach() for value in plain if value.dtype == torch.float32 and value.dim() > 1]
