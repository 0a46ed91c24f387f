"""Estimate how much rounding each tensor to 8 bits disturbs a graph's outputs.

To first order, a rounding error changes an output by its product with the output's gradient. One backward pass from a
random mixture of the outputs gives that for all tensors at once.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import Constants, is_float, op_name, written
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm.quantization.gradients import backward
from etx_plugin_qualcomm.quantization.masks import HUGE

# The noise that is acceptable is this far below an output, and the second value below its variation between samples.
_GOAL_DB, _VARIATION_GOAL_DB = 33.0, 23.0
_BACKWARD_PASSES = 6


def noise_of_8_bits(
    program: ExportedProgram, constants: Constants, tensors: Sequence[Node], samples: Sequence[Sequence[Tensor]]
) -> dict[Node, float]:
    """Return the noise that each of ``tensors`` adds to the outputs, as a share of the noise that is acceptable."""
    ends, results = dict[Node, Tensor](), collections.defaultdict[Node, list[Tensor]](list)
    sinks = _sinks(program)
    with torch.no_grad():
        for sample in samples:
            values = _run(program, constants, sample, {*tensors, *sinks})
            for node in (node for node in tensors if values[node].numel()):
                found = torch.stack(_ordinary(node, values[node]).aminmax())
                ends[node] = torch.stack(torch.cat([found, ends.get(node, found * 0)]).aminmax())
            for node in sinks:
                results[node].append(_ordinary(None, values[node]))
    allowed = {node: _acceptable_noise(found) for node, found in results.items()}
    noise, generator = dict.fromkeys(ends, 0.0), torch.Generator().manual_seed(0)
    passes = [samples[number % len(samples)] for number in range(_BACKWARD_PASSES)]
    for sample in passes:
        with torch.enable_grad():
            values = _run(program, constants, sample, {*tensors, *sinks})
        mixture = [
            (values[node], torch.randn(values[node].shape, generator=generator) / allowed[node] ** 0.5)
            for node in sinks
            if allowed[node]
        ]
        for node, gradient in backward(mixture, {node: values[node] for node in ends}).items():
            if step := float(ends[node][1] - ends[node][0]) / 255:
                x = _ordinary(node, values[node].detach())
                change = (gradient * ((x / step).round() * step - x)).nan_to_num(0, 0, 0).double()
                # The first term shows errors that add up, such as many small values that all become 0.
                noise[node] += float(change.sum() ** 2 + change.square().sum()) / 2 / len(passes)
    return noise


def _sinks(program: ExportedProgram) -> list[Node]:
    """Return the float tensors that are outputs, or through whose readers no gradient comes back."""
    return [
        node
        for node in program.graph.nodes
        if is_float(node) and node.op == "call_function" and any(map(_ends_gradients, node.users))
    ]


def _ends_gradients(user: Node) -> bool:
    """Tell whether a node is the output, gives only integers, or is foreign to autograd, as a branch is."""
    value = user.meta.get("val")
    gives_integers = isinstance(value, Tensor) and not value.is_floating_point()
    if "assert" in op_name(user):
        return False
    return user.op == "output" or gives_integers or not op_name(user).startswith(("aten.", "getitem"))


def _ordinary(node: Node | None, value: Tensor) -> Tensor:
    """Return the values that a range must hold, which are neither a mask's nor cut off by the ReLU that follows."""
    is_rectified = node is not None and all(operators.kind(user) == "relu" for user in node.users)
    value = value.float().nan_to_num(0, 0, 0)
    return value.relu() if is_rectified else value.masked_fill(value <= HUGE, 0)


def _acceptable_noise(results: Sequence[Tensor]) -> float:
    """Return the squared error that one sample's result may have."""
    power = sum(float(item.square().sum()) for item in results) / len(results) / 10 ** (_GOAL_DB / 10)
    if len(results) < 4 or len({item.shape for item in results}) > 1:
        return power
    variation = float(torch.stack(list(results)).var(0).sum()) / 10 ** (_VARIATION_GOAL_DB / 10)
    return min(power, variation or power)


def _run(
    program: ExportedProgram, constants: Constants, sample: Sequence[Tensor], kept: set[Node]
) -> dict[Node, Tensor]:
    """Run the graph from its initial state, and return the values of ``kept``."""
    found: dict[Node, Tensor] = {}

    class Keeping(torch.fx.Interpreter):
        def run_node(self, n: Node) -> Any:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not _ends_gradients(n) and not written(n)):
                value = super().run_node(n)
            if n in kept:
                if torch.is_grad_enabled() and not value.requires_grad:
                    value = value.detach().requires_grad_().clone()
                found[n] = value
            return value

    given, stored = iter(sample), {**program.constants, **program.state_dict}
    nodes = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    inputs = [
        constants[node] if node in constants else (stored[spec.target] if spec.target else next(given)).detach().clone()
        for node, spec in nodes
    ]
    Keeping(program.graph_module).run(*inputs, enable_io_processing=False)
    return found
