"""Run a graph on samples in float32, and note where float16 would fail."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.nn import functional

from etx._compat import torch_compat
from etx.graph.constants import Constants
from etx.graph.float16 import arithmetic
from etx.graph.nodes import arguments, op_name

aten = torch.ops.aten
# Other inputs may give values this many times the samples' largest. Verification tries inputs 16 times as large.
_HEADROOM, LARGER_INPUTS = 32, 16
_LEAST_ROUNDING_DB, _LEAST_SUM_DB = 45.0, 38.0
# A sum of up to this many terms keeps its digits. Longer ones are tried on the first few samples, and on a crop.
_SHORT_SUM, _SAMPLES_FOR_SUMS, _CROP = 64, 3, 32

OVERFLOWS = "its values come too near to float16's largest"
UNDERFLOWS = "its values are too small for float16"
LOSES_ITS_SUM = "its sum would be lost in float16"


class RangeRecorder(Interpreter):
    """``values`` has what is wrong with storing a node's result in float16, and ``sums`` with computing it so."""

    def __init__(self, program: ExportedProgram, nodes: set[Node], masked: set[Node], tries_sums: bool) -> None:
        super().__init__(program.graph_module)
        self.values: dict[Node, str] = {}
        self.sums: dict[Node, str] = {}
        self.largest: dict[Node, float] = {}
        self.needed: dict[Node, float] = {}
        self._program, self._constants = program, Constants(program)
        self._summed, self._masked = nodes if tries_sums else set(), masked
        self._stored = {*nodes, *(source for node in nodes for source in node.all_input_nodes)}
        self._seen: collections.Counter[Node] = collections.Counter()
        self._is_made_up, self._room, self.values_seen = False, _HEADROOM, 0
        self._tensors = {**program.state_dict, **program.constants}
        specs, constants = program.graph_signature.input_specs, {node.name for node in self._constants}
        # The graph may write to its buffers, and the program must start where the model did.
        targets = (spec.target for spec in specs if spec.target and spec.arg.name not in constants)
        self._state = {target: self._tensors[target].clone() for target in targets}

    def add(self, sample: Sequence[torch.Tensor], also_enlarged: bool) -> None:
        self._run(sample, False, _HEADROOM)
        if also_enlarged and not self._state and any(x.is_floating_point() for x in sample):
            with contextlib.suppress(RuntimeError, IndexError):  # The model may refuse such values.
                self._run([x * LARGER_INPUTS if x.is_floating_point() else x for x in sample], True, 2)

    def add_made_up(self, sample: Sequence[torch.Tensor]) -> None:
        """Run a sample that counts only for what overflows."""
        self._run(sample, True, _HEADROOM)

    def _run(self, sample: Sequence[torch.Tensor], is_made_up: bool, room: int) -> None:
        self._is_made_up, self._room = is_made_up, room
        inputs, stored = (x.clone() for x in sample), self._tensors | self._state
        values = [
            stored[spec.target] if spec.target else next(inputs) for spec in self._program.graph_signature.input_specs
        ]
        with torch.no_grad():
            self.run(*values, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        if n.target is torch_compat.ASSERT_SCALAR:  # The lowered program has none, and takes sizes that these refuse.
            return None
        result = super().run_node(n)
        is_float = isinstance(result, torch.Tensor) and result.dtype == torch.float32 and result.numel()
        is_constant = n in self._constants
        if n in self._stored and is_float and not (is_constant and self._seen[n]):
            self._seen[n] += not self._is_made_up
            self.values_seen += result.numel()
            largest, room = arithmetic.largest(result), 1 if is_constant or n in self._masked else self._room
            self.largest[n] = max(self.largest.get(n, 0), 0 if self._is_made_up else largest)
            self.needed[n] = max(self.needed.get(n, 0), largest * room)
            if largest * room > arithmetic.LARGEST:
                self.values[n] = OVERFLOWS
            elif not self._is_made_up and arithmetic.underflows(result, _LEAST_ROUNDING_DB):
                self.values.setdefault(n, UNDERFLOWS)
            if n in self._summed and not self._is_made_up and self._seen[n] <= _SAMPLES_FOR_SUMS:
                operands = _as_matrices(n, torch.fx.map_arg(arguments(n), self.env.__getitem__))
                if operands and operands[0].shape[1] > _SHORT_SUM and arithmetic.sum_db(*operands) < _LEAST_SUM_DB:
                    self.sums[n] = LOSES_ITS_SUM
        return result


def _as_matrices(node: Node, given: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None] | None:
    """Return the rows, the weights and the bias of a product, with its terms in channels-last order."""
    if node.target is aten.linear.default:
        return given["input"].reshape(-1, given["input"].shape[-1]), given["weight"], given["bias"]
    if node.target in (aten.bmm.default, aten.matmul.default):
        first, second = (x.reshape(-1, *x.shape[-2:]) for x in given.values())
        return first[0], second[0].T, None
    if not op_name(node).startswith(("aten.conv1d.", "aten.conv2d.")):
        return None
    x, weight = (item if given["weight"].dim() == 4 else item[..., None] for item in (given["input"], given["weight"]))
    x = x.reshape(-1, *x.shape[-3:])[:1, : weight.shape[1]]
    for axis, taps in enumerate(weight.shape[2:], 2):
        size = min(x.shape[axis], _CROP + taps)
        x = x.narrow(axis, (x.shape[axis] - size) // 2, size)
    windows = functional.unfold(x, weight.shape[2:], padding=tuple(size // 2 for size in weight.shape[2:]))
    rows = windows[0].unflatten(0, (weight.shape[1], math.prod(weight.shape[2:]))).permute(2, 1, 0).flatten(1)
    first_group = slice(len(weight) // given["groups"])
    bias = None if given["bias"] is None else given["bias"][first_group]
    return rows, weight[first_group].permute(0, 2, 3, 1).flatten(1), bias
