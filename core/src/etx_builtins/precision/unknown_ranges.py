"""Find the nodes whose calibrated range would be exceeded in real use, given the gaps in the samples.

``find_by_structure`` and ``find_by_trial`` both return a mapping from a node's name to the reason of its gap.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etx.errors import EtxError, ExportError, boundary
from etx.graph import control_flow
from etx.job.group import set_state
from etx.spec.context import Context
from etx.steps.quantize.keep_float import fused_head, reads_integers, writes_integers
from etx_builtins.precision import observers
from etx_builtins.precision.gaps import CalibrationGap

# A range is too narrow if the part that it clips has more than this fraction of the tensor's power.
_MOST_CLIPPED = 0.01


def find_by_structure(module: GraphModule, gaps: Sequence[CalibrationGap]) -> dict[str, str]:
    """Return the quantized nodes that depend on a branch whose results the samples do not show."""
    found: dict[str, str] = {}
    for gap in (gap for gap in gaps if gap.is_total or gap.sides):
        sites = {site for site, _ in gap.sides}
        reached = {node for node in module.graph.nodes if gap.is_total or sites & set(control_flow.sites_at(node))}
        for node in module.graph.nodes:
            if node in reached or not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
                found |= {node.name: gap.reason} if reads_integers(node) or writes_integers(node) else {}
    return found


def find_by_trial(module: GraphModule, gaps: Sequence[CalibrationGap]) -> dict[str, str]:
    """Run the gaps' made-up samples on the calibrated ``module``, and return the nodes whose ranges clip them."""
    found: dict[str, str] = {}
    # The buffers hold the model's state and, before training, the statistics of its batch norms.
    state = {name: value.clone() for name, value in module.named_buffers()} if gaps else {}
    for gap in gaps:
        trial = _Clipping(module)
        for sample in gap.samples:
            with contextlib.suppress(EtxError), boundary("A made-up sample was refused"), torch.no_grad():
                set_state(module, {**state, **sample.state})
                trial.run(*sample.tensors)
        nodes = (node for seen in trial.clipped for node in (observers.source_of(seen), *observers.readers_of(seen)))
        found = {item.name: gap.reason for node in nodes for item in (node, fused_head(node))} | found
    set_state(module, state)
    return found


def observe(module: GraphModule, gaps: Sequence[CalibrationGap]) -> None:
    """Let the observers see the gaps' made-up samples, so that their ranges hold those too."""
    for sample in (sample for gap in gaps for sample in gap.samples):
        with contextlib.suppress(EtxError), boundary("A made-up sample was refused"), torch.no_grad():
            set_state(module, sample.state)
            module(*(tensor.clone() for tensor in sample.tensors))


class _Clipping(observers.Unobserved):
    """An interpreter that collects the observers whose calibrated range clips too much."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.clipped: set[Node] = set()

    def look_at(self, node: Node, observer: Any, value: torch.Tensor) -> None:
        # For training, a fake quantizer wraps the observer.
        observer = getattr(observer, "activation_post_process", observer)
        low, high = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
        if low is None or high is None or low.numel() != 1 or low > high or not value.is_floating_point():
            return
        value = value.double().nan_to_num(0, 1e30, -1e30)
        cut = value - value.clamp(min(float(low), 0), max(float(high), 0))
        if cut.square().sum() > _MOST_CLIPPED * value.square().sum():
            self.clipped.add(node)


def report(module: GraphModule, unknown: Mapping[str, str], context: Context) -> tuple[str, ...]:
    """Add a note for each reason why ranges are unknown, and return the reasons."""
    reasons = tuple(dict.fromkeys(unknown.values()))
    for reason in reasons:
        if names := observers.describe_modules(node for node in module.graph.nodes if unknown.get(node.name) == reason):
            context.note(f"No fixed range is used for {names}, because {reason}.")
    return reasons


@contextlib.contextmanager
def explaining(reasons: Sequence[str]) -> Iterator[None]:
    """Explain a ``nothing-delegated`` error by the unknown ranges.

    A backend that has only integers takes nothing from a model that was left in float, and cannot know the reason.
    """
    try:
        yield
    except ExportError as error:
        if error.code != "nothing-delegated" or not reasons:
            raise
        raise ExportError(
            f"Nothing reached the backend: no layer has a range that real use would keep to, because {reasons[0]}.",
            "Calibrate on samples that show real use, or use a float recipe.",
            code=error.code,
        ) from error
