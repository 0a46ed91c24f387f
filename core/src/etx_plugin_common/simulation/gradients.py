"""Find how much the float model's outputs depend on each layer's results, by differentiating the network."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from etx_plugin_common.simulation.held_out_scorer import are_logits
from etx_plugin_common.simulation.layers import Layer
from etx_plugin_common.simulation.network import CannotFitError, Network
from etx_plugin_common.simulation.samples import Samples
from etx_plugin_common.simulation.spool import Spool

# It takes a layer, its input and the gradient of its result.
Listener = Callable[[Layer, torch.Tensor, torch.Tensor], None]


def backpropagate(
    network: Network, samples: Samples, numbers: Sequence[int], layers: Iterable[Layer], listen: Listener
) -> None:
    """Call ``listen`` for each of ``layers`` in each sample.

    The gradients are those of a random direction of the outputs. Their square is, on average, the error of the outputs
    for each squared error of the layer, as ``HeldOutScorer`` measures it.
    """
    stream, wanted, generator = samples.stream(True, 1, numbers=numbers), set(layers), torch.Generator().manual_seed(0)
    state = {node: value.detach() for node, value in network.initial_state.items()}
    for index, number in enumerate(numbers):
        network.context.progress("Choosing layers for 8 bits", index, len(numbers))
        spool, starts = _SavedTensors(), list[torch.Tensor]()

        def watch(node: Node, values: dict[Node, Any], spool: _SavedTensors = spool, starts: Any = starts) -> None:
            if (layer := network.layers.get(node)) in wanted:
                if not values[node].requires_grad:
                    starts.append(values[node].requires_grad_())
                x = spool.pack(values[layer.source].detach(), always=True)
                values[node].register_hook(functools.partial(lambda x, g: listen(layer, spool.unpack(x), g), x))

        try:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(spool.pack, spool.unpack):
                outputs = [samples.unpadded(number, y) for y in stream.run_whole(index, state, watch)]
            outputs = [y for y in outputs if y.requires_grad]
            with warnings.catch_warnings(action="ignore"):  # ExecuTorch's attention operator declares no gradient.
                directions = [_direction(y.detach(), generator) for y in outputs]
                torch.autograd.grad(outputs, starts, directions, allow_unused=True)
        except (RuntimeError, ValueError) as error:
            raise CannotFitError(f"its gradient cannot be computed ({type(error).__name__})") from error


class _SavedTensors:
    """The activations that the backward pass needs, in a file. Weights stay where they are."""

    def __init__(self) -> None:
        self._spool = Spool()

    def pack(self, tensor: torch.Tensor, always: bool = False) -> torch.Tensor | int:
        return self._spool.append(tensor) if always or tensor.requires_grad else tensor

    def unpack(self, packed: torch.Tensor | int) -> torch.Tensor:
        return self._spool[packed] if isinstance(packed, int) else packed


def _direction(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    noise = torch.randn(output.shape, generator=generator)
    if not are_logits(output):
        return noise / output.nan_to_num(0, 0, 0).norm().clamp_min(1e-30)
    # Its covariance is the Hessian of the KL divergence.
    shares = output.softmax(-1)
    noise *= shares.sqrt()
    return noise - shares * noise.sum(-1, keepdim=True)
