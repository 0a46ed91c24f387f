"""Tell a pass which operators of a float32 graph can safely be computed in float16."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph.constants import Constants
from etx.graph.editor import PassContext
from etx.graph.float16 import reach, trials
from etx.graph.float16.arithmetic import LARGEST, SMALLEST
from etx.graph.float16.recorder import LARGER_INPUTS, OVERFLOWS, UNDERFLOWS, RangeRecorder
from etx.graph.nodes import arguments, is_float, packet_name

_MASK = "it reads a mask, whose values float16 does not have"
_UNKNOWN = "no sample shows how large its values get"
_GROWS = "it reads a buffer that may grow from call to call"
_NUMBER = "it takes a number, such as an epsilon, that float16 does not have"


@dataclass(frozen=True)
class Float16Survey:
    """A survey says where float16 would fail, for the nodes that were asked about and the tensors that they read.

    - ``largest`` has each tensor's largest magnitude on the samples. ``needed`` adds the room for other inputs.
    - ``overflows`` and ``underflows`` are the tensors that another scale could mend.
    - ``unknown_inputs`` are the inputs whose range no sample shows, and ``unbounded`` is what they reach before a norm.
    - ``largest_outlier`` is the factor by which an input may exceed the samples, for ``context.largest_outlier``.
    """

    largest: Mapping[Node, float]
    needed: Mapping[Node, float]
    overflows: set[Node]
    underflows: set[Node]
    unknown_inputs: list[Node]
    unbounded: set[Node]
    _unfit_values: Mapping[Node, str]
    _unfit_operators: Mapping[Node, str]
    largest_outlier: float = LARGER_INPUTS

    def reason(self, node: Node) -> str | None:
        """Return why ``node`` cannot be computed in float16, or None if it can."""
        # What a tiny bias loses shows in the result, if it matters.
        bias = arguments(node).get("bias")
        stored = [item for item in (*node.all_input_nodes, node) if item is not bias or item in self.overflows]
        reasons = map(self._unfit_values.get, filter(_holds_floats, stored))
        return next(filter(None, reasons), self._unfit_operators.get(node))


def survey_float16(
    program: ExportedProgram, context: PassContext, nodes: Iterable[Node], adds_in_float16: bool = False
) -> Float16Survey:
    """Run an ``aten`` pass's graph on its samples and on made-up inputs, and find where ``nodes`` fail in float16.

    Set ``adds_in_float16`` if the backend keeps the sums of its matrix products and convolutions in float16.
    """
    constants, nodes, state = Constants(program), set(nodes), reach.state(program)
    huge_masks, fitting_masks = reach.masks(program, constants)
    recorder = RangeRecorder(program, nodes, fitting_masks, adds_in_float16)
    unknown = trials.run(recorder, program, context)
    unbounded = reach.unbounded(program, [*unknown, *state] if unknown else [])
    growing = reach.unbounded(program, filter(reach.accumulates, state))
    unfit = recorder.values | dict.fromkeys(growing, _GROWS) | dict.fromkeys(unbounded, _UNKNOWN)
    return Float16Survey(
        recorder.largest,
        recorder.needed,
        {node for node, reason in recorder.values.items() if reason == OVERFLOWS},
        {node for node, reason in recorder.values.items() if reason == UNDERFLOWS},
        unknown,
        unbounded,
        unfit | dict.fromkeys(huge_masks, _MASK),
        recorder.sums | {node: _NUMBER for node in nodes if _takes_an_unfit_number(node, constants)},
    )


def _holds_floats(node: Node) -> bool:
    return is_float(node) or isinstance(node.meta.get("val"), tuple | list)


def _takes_an_unfit_number(node: Node, constants: Constants) -> bool:
    """A norm's own epsilon does not count, since a backend's kernel adds it to a wider sum."""
    scalars = [node, *(item for item in node.all_input_nodes if item in constants and is_float(item))]
    numbers = [abs(value) for item in scalars for value in reach.numbers(item, constants) if 0 < abs(value) < math.inf]
    return packet_name(node) not in reach.NORMS and not all(SMALLEST <= value <= LARGEST for value in numbers)
