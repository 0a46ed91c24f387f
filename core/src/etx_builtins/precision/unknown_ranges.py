"""Find the nodes whose calibrated range real use would leave, given the gaps in the samples.

Each function gives them by name, with the gap's reason.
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

# A range is too narrow if what it cuts off has this share of a tensor's power.
_MOST_CLIPPED = 0.01


def by_structure(module: GraphModule, gaps: Sequence[CalibrationGap]) -> dict[str, str]:
    """All that follows a branch whose results the samples do not show."""
    found: dict[str, str] = {}
    for gap in (gap for gap in gaps if gap.is_total or gap.sides):
        sites = {site for site, _ in gap.sides}
        reached = {node for node in module.graph.nodes if gap.is_total or sites & set(control_flow.sites_at(node))}
        for node in module.graph.nodes:
            if node in reached or not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
                found |= {node.name: gap.reason} if reads_integers(node) or writes_integers(node) else {}
    return found


def by_trial(module: GraphModule, gaps: Sequence[CalibrationGap]) -> dict[str, str]:
    """``module`` has been calibrated."""
    found: dict[str, str] = {}
    # Its state, and before training the statistics of its batch norms.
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


class _Clipping(observers.Unobserved):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.clipped: set[Node] = set()

    def look_at(self, node: Node, observer: Any, value: torch.Tensor) -> None:
        observer = getattr(observer, "activation_post_process", observer)  # For training, it is inside another.
        low, high = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
        if low is None or high is None or low.numel() != 1 or low > high or not value.is_floating_point():
            return
        value = value.double().nan_to_num(0, 1e30, -1e30)
        cut = value - value.clamp(min(float(low), 0), max(float(high), 0))
        if cut.square().sum() > _MOST_CLIPPED * value.square().sum():
            self.clipped.add(node)


def report(module: GraphModule, unknown: Mapping[str, str], context: Context) -> tuple[str, ...]:
    """The reasons, each of which gets a note."""
    reasons = tuple(dict.fromkeys(unknown.values()))
    for reason in reasons:
        if names := observers.named(node for node in module.graph.nodes if unknown.get(node.name) == reason):
            context.note(f"No fixed range is used for {names}, because {reason}.")
    return reasons


@contextlib.contextmanager
def explaining(reasons: Sequence[str]) -> Iterator[None]:
    """A backend that has only integers takes nothing of a model that was left in float, and does not know why."""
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
