"""Make plausible inputs that differ from the samples: much smaller values, zeros, and values without their offset.

A mean that has been moved into a bias, or a bias that corrects a mean error, is right only while the input has that
mean. The probes go through the model as samples do, so a layer is judged only on inputs that it can really receive.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from etx.graph import is_tensor, packet_name
from etx_plugin_common.simulation.network import Network
from etx_plugin_common.simulation.spool import Spool

_SHRINK_FACTOR = 16
# An offset with less than this fraction of an input's energy is not worth a probe.
_LEAST_OFFSET = 0.25
_SAMPLES_FOR_OFFSET = 16
_LOOKUPS = {"embedding", "embedding_bag", "index", "index_select", "gather"}
_PARTS_OF_NORMS = {"layer_norm", "rms_norm", "group_norm", "rsqrt", "sqrt", "pow", "linalg_vector_norm"}
# An additive mask hides a position with a value at or below this.
_MASKED = -1e4


def make(network: Network, inputs: Sequence[Spool], count: int) -> Iterator[list[torch.Tensor]]:
    """Yield probes that are derived from the first of the ``count`` samples.

    A model whose tokens pass through a norm before the first layer gets none.
    """
    first = [spool[0] for spool in inputs]
    values = {
        index: [inputs[index][number] for number in range(min(count, _SAMPLES_FOR_OFFSET))]
        for index, node in enumerate(network.inputs)
        if _holds_magnitudes(network, node)
    }
    values = {index: found for index, found in values.items() if not all(map(_is_mask, found))}
    offsets = {index: _offset(found) for index, found in values.items()}
    quietest = {index: _smallest_row(network, node) for index, node in enumerate(network.inputs)}
    for changed in (
        {index: first[index] / _SHRINK_FACTOR for index in values},
        {index: torch.zeros_like(first[index]) for index in values},
        {index: _remove_offset(first[index], offset) for index, offset in offsets.items() if offset is not None},
        {index: torch.full_like(first[index], row) for index, row in quietest.items() if row is not None},
    ):
        if changed:
            yield [changed.get(index, x).to(x.dtype) for index, x in enumerate(first)]


def _holds_magnitudes(network: Network, node: Node) -> bool:
    """Tell whether the input holds magnitudes. Integers do if they are pixels or sound, but not tokens or positions."""
    value = node.meta["val"]
    if value.is_floating_point() or value.dtype in (torch.uint8, torch.int8, torch.int16):
        return True
    floats = (user for user in network.users[node] if is_tensor(user) and user.meta["val"].is_floating_point())
    return value.dim() > 1 and any(packet_name(user) not in _LOOKUPS for user in floats)


def _is_mask(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all() or ((x == 0) | (x.double() <= _MASKED)).all())


def _offset(values: Sequence[torch.Tensor]) -> torch.Tensor | None:
    alike = torch.stack([x for x in values if x.shape == values[0].shape]).double()
    mean = alike.mean(0) if len(alike) > 1 else alike.mean()
    return mean if mean.square().mean() > _LEAST_OFFSET * alike.square().mean() else None


def _remove_offset(x: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    return x - offset if x.dtype.is_signed else (x - offset).abs()


def _smallest_row(network: Network, node: Node) -> int | None:
    """Return the index of the smallest row, such as the padding row, in the table that ``node`` indexes.

    The result is None if a norm comes before the first layer.
    """
    for user in network.users[node]:
        if packet_name(user) == "embedding" and (table := network.constants.get(user.all_input_nodes[0])) is not None:
            later = (step for step in network.steps if step > user)
            met = next((step for step in later if step in network.layers or packet_name(step) in _PARTS_OF_NORMS), None)
            return int(table.float().norm(dim=1).argmin()) if met in network.layers else None
    return None
