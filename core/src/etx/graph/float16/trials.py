"""Choose the inputs that a graph is surveyed on: the samples, and made-up ones for what those leave open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph.constants import Constants
from etx.graph.editor import PassContext
from etx.graph.float16 import reach
from etx.graph.float16.recorder import RangeRecorder
from etx.graph.nodes import packet_name
from etx.graph.programs import user_inputs

# Samples may be thousands of steps of text, which would take a quarter of an hour.
_ENOUGH_SAMPLES, _ENOUGH_VALUES = 16, 2**31
# Of noise in the place of an input whose size is not known. At 256, a bias or a norm's epsilon no longer counts.
_SIZES = (1, 256)


def run(recorder: RangeRecorder, program: ExportedProgram, context: PassContext) -> list[Node]:
    """Run the trials, and return the inputs whose range is not known because no sample varies them."""
    inputs = user_inputs(program)
    unknown = {index for index, node in enumerate(inputs) if reach.is_measurement(node)}
    first, has_only_indices, indices = None, not unknown, set[object]()
    has_state = bool(reach.state(program))
    for number, sample in enumerate(context.samples()):
        first = first or sample
        unknown = {index for index in unknown if not _varies(sample[index], first[index])}
        if has_only_indices:
            own = {(index, value) for index, x in enumerate(sample) for value in (*x.unique().tolist(), x.shape)}
            is_step = has_state and all(x.numel() <= 1 for x in sample)
            is_enough = number >= _ENOUGH_SAMPLES and recorder.values_seen >= _ENOUGH_VALUES
            if is_enough and (is_step or own <= indices):
                continue
            indices |= own
        recorder.add(sample, also_enlarged=not number)
    if first is None:
        recorder.add(first := context.example(), also_enlarged=True)
    for made_up in _made_up(program, first, unknown):
        with contextlib.suppress(RuntimeError, IndexError):  # The model may refuse such values.
            recorder.add_made_up(made_up)
    return [inputs[index] for index in sorted(unknown)]


def _varies(x: torch.Tensor, first: torch.Tensor) -> bool:
    return bool((x != (x if x.numel() > 1 else first).flatten()[:1]).any())


def _made_up(program: ExportedProgram, like: Sequence[torch.Tensor], unknown: set[int]) -> Iterator[list[torch.Tensor]]:
    """Behind a norm, an example of zeros leaves only the biases. And samples may lack a table's largest rows."""
    seeded, constants = torch.Generator().manual_seed(0), Constants(program)

    def noise(x: torch.Tensor, size: float) -> torch.Tensor:
        if x.is_floating_point():
            return (torch.randn(x.shape, generator=seeded) * size).to(x.dtype)
        return torch.randint(min(size + 1, torch.iinfo(x.dtype).max), x.shape, generator=seeded).to(x.dtype)  # type: ignore[call-overload]

    for size in _SIZES if unknown else ():
        yield [noise(x, size) if index in unknown else x for index, x in enumerate(like)]
    for index, node in enumerate(user_inputs(program)):
        lookups = (user for user in node.users if packet_name(user) == "embedding")
        for table in (constants[user.args[0]] for user in lookups if user.args[0] in constants):
            x, ranked = like[index], table.float().norm(dim=1).argsort(descending=True)
            places = torch.arange(x.numel()).view(x.shape)
            for rows in (ranked[places % len(ranked)], ranked[places * len(ranked) // max(x.numel(), 1)]):
                yield [*like[:index], rows.to(x.dtype), *like[index + 1 :]]
