"""This module rewrites LSTM, GRU and RNN as two linear layers: one for all steps' inputs, and one in a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import linear

from etx._compat import torch_compat
from etx.graph.builder import PREFERS_FLOAT, marking
from etx.graph.nodes import arguments
from etx.spec.extensions import CaptureRewrite
from etx.steps.capture.rewrites import CapturedCall
from etx_builtins.models import _compat

aten = torch.ops.aten
# The new state, from the input's product, the hidden state's, and the old state. The hidden state comes first.
Cell = Callable[..., list[Tensor]]


def _gates(values: Tensor, count: int) -> list[Tensor]:
    width = values.shape[-1] // count
    return [values[..., start : start + width] for start in range(0, count * width, width)]


def _lstm(from_input: Tensor, from_hidden: Tensor, _hidden: Tensor, cell: Tensor) -> list[Tensor]:
    # Starting an operator costs more than a small one computes, so one sigmoid takes all four parts.
    write, keep, _, show = _gates((total := from_input + from_hidden).sigmoid(), 4)
    cell = keep * cell + write * _gates(total, 4)[2].tanh()
    return [show * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    edge = 2 * hidden.shape[-1]
    reset, keep = _gates((from_input[..., :edge] + from_hidden[..., :edge]).sigmoid(), 2)
    new = (from_input[..., edge:] + reset * from_hidden[..., edge:]).tanh()
    return [new + keep * (hidden - new)]


def _tanh(from_input: Tensor, from_hidden: Tensor, _hidden: Tensor) -> list[Tensor]:
    return [(from_input + from_hidden).tanh()]


def _relu(from_input: Tensor, from_hidden: Tensor, _hidden: Tensor) -> list[Tensor]:
    return [(from_input + from_hidden).relu()]


def _step(cell: Cell, from_input: Tensor, state: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    from_hidden = linear(state[0], weight, bias)
    with marking(PREFERS_FLOAT):  # Its rounding would add up from step to step.
        return cell(from_input, from_hidden, *state)


def _one_call(cell: Cell, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = _step(cell, linear(x, w_ih, b_ih), _listed(hx), w_hh, b_hh)
    return state if len(state) > 1 else state[0]


def _listed(hx: Any) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _reversed(x: Tensor) -> Tensor:
    """Reverse the steps. This copies a whole step at a time, where ExecuTorch's ``flip`` copies single values."""
    return x.index_select(0, torch.arange(x.shape[0] - 1, -1, -1))


def _direction(
    cell: Cell, x: Tensor, state: list[Tensor], params: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, list[Tensor]]:
    """Run one direction of one layer. ``params`` are the two weights, then any biases, then any projection."""
    count, own = len(state), (params[1], *params[3 if has_biases else 2 :])

    def step(*values: Tensor) -> list[Tensor]:
        weight, *rest = values[count + 1 :]
        hidden, *others = _step(cell, values[count], values[:count], weight, rest.pop(0) if has_biases else None)
        hidden = linear(hidden, rest[0]) if rest else hidden
        return [hidden, *others, hidden]

    *state, outputs = torch_compat.SCAN(step, state, [linear(x, params[0], params[2] if has_biases else None)], own)
    return outputs, state


def _layers(
    cell: Cell,
    x: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    directions, states = 1 + bidirectional, list[list[Tensor]]()
    each = len(params) // (num_layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(num_layers):
        x = drop(x, dropout, train) if layer and dropout else x
        outputs = []
        for order in list[Any]([torch.Tensor.contiguous, _reversed])[:directions]:
            own, start = params[len(states) * each :][:each], [item[len(states)] for item in _listed(hx)]
            output, state = _direction(cell, order(x), start, own, has_biases)
            outputs.append(order(output))
            states.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return [(x.transpose(0, 1) if batch_first else x).contiguous(), *map(torch.stack, zip(*states, strict=True))]


def _shapes(x: Tensor, hx: Any, *settings: Any) -> tuple[Tensor, ...]:
    """Return tensors shaped like the layer's results. PyTorch would step through the sequence, and fix its length."""
    state = _listed(hx)
    width = state[0].shape[-1] * (1 + settings[-2])
    return x.new_empty(*x.shape[:2], width), *(item.new_empty(item.shape) for item in state)


_CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
_FUNCTIONS = {
    **{getattr(aten, name).input: functools.partial(_layers, cell) for name, cell in _CELLS.items()},
    **{getattr(aten, f"{name}_cell").default: functools.partial(_one_call, cell) for name, cell in _CELLS.items()},
}


def _rewrite(call: CapturedCall) -> Any:
    return call.trace(_FUNCTIONS[call.node.target], *arguments(call.node).values())


REWRITE = CaptureRewrite(list(_FUNCTIONS), _rewrite)


def for_any_length() -> AbstractContextManager[None]:
    """Have tracing keep a recurrent layer as one operator, whose sequence may have a dynamic length."""
    return _compat.with_shapes_from({getattr(aten, name).input: _shapes for name in _CELLS})
