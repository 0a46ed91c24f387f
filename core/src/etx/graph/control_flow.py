"""Represent a branch or a loop as one operator call, whose bodies are separate programs.

Passes, quantizers and partitioners read only a program's top-level graph. So each body goes through them separately,
with its own weights, and they leave the call in the outer graph alone. This module is not part of the public toolkit.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import programs
from etx.graph.nodes import calls, op_name

_NAME = "etx.control_flow.default"
_numbers = itertools.count()
# A graph refers to its control flow by a key in this table. The ``Method`` holds the strong reference.
_flows_by_key: weakref.WeakValueDictionary[str, ControlFlow] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Site:
    """A site describes a branch or a loop, and stays the same while its bodies are rewritten.

    A ``cond`` takes its predicate, and then the operands of its two bodies. A ``scan`` takes ``carries`` state tensors,
    then ``sequences`` tensors to step through, and then other operands. ``place`` locates a branch that the user wrote.
    If ``is_exact`` is set, the bodies get no passes and no quantization.
    """

    kind: Literal["cond", "scan"]
    carries: int = 0
    sequences: int = 0
    place: str | None = None
    is_exact: bool = False


@dataclass(frozen=True, eq=False)
class ControlFlow:
    """A branch or a loop with its bodies. ``inner`` holds the control flow that is nested in the bodies.

    A body is never edited. A step that changes one creates a new ``ControlFlow``.
    """

    site: Site
    bodies: tuple[ExportedProgram, ...]
    inner: tuple[ControlFlow, ...] = ()
    key: str = field(init=False, default_factory=lambda: f"etx-body-{next(_numbers)}")

    def __post_init__(self) -> None:
        _flows_by_key[self.key] = self

    @functools.cached_property
    def functions(self) -> list[Callable[..., Sequence[torch.Tensor]]]:
        return [programs.eager(body).module.forward for body in self.bodies]  # type: ignore[attr-defined]


# A listener is told of each call of a body. It receives the site, the body's index, and the inputs.
Listener = Callable[[Site, int, Sequence[torch.Tensor]], None]
_listener: ContextVar[Listener] = ContextVar("listener", default=lambda site, number, inputs: None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell ``listener`` of every call of a body while the block runs."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def find_flows(program: ExportedProgram) -> list[tuple[Node, ControlFlow]]:
    """Return each branch or loop in the program's own graph, with the node that calls it."""
    return [(node, _flows_by_key[str(node.args[0])]) for node in calls(program.graph_module) if op_name(node) == _NAME]


def with_bodies(program: ExportedProgram) -> list[ExportedProgram]:
    """Return the program and all the bodies inside it, at any depth."""
    return [program, *(part for _, flow in find_flows(program) for body in flow.bodies for part in with_bodies(body))]


def all_calls(program: ExportedProgram) -> list[Node]:
    return [node for part in with_bodies(program) for node in calls(part.graph_module)]


def sites_in(program: ExportedProgram) -> list[Site]:
    return [flow.site for part in with_bodies(program) for _, flow in find_flows(part)]


def sites_at(node: Node) -> list[Site]:
    """Return the site that ``node`` calls and the sites nested in it. The list is empty for any other node."""
    if node.op != "call_function" or op_name(node) != _NAME:
        return []
    flow = _flows_by_key[str(node.args[0])]
    return [flow.site, *(site for body in flow.bodies for site in sites_in(body))]


def without_keys(text: str) -> str:
    """Remove the keys of control flow from a graph's text, so that the text is the same in every export."""
    return re.sub(r"etx-body-[0-9]+", "", text)


def _run(key: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    flow, listener = _flows_by_key[key], _listener.get()
    site = flow.site

    def call(number: int, operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        listener(site, number, operands)
        return flow.functions[number](*operands)

    with torch.no_grad():
        inputs = [tensor.contiguous() for tensor in inputs]
        if site.kind == "cond":
            return list(map(_copy, call(0 if inputs[0] else 1, inputs[1:])))
        state, sequences, others = split_scan_inputs(site, inputs)
        steps = []
        for items in zip(*sequences, strict=True):
            results = call(0, [*state, *items, *others])
            state = list(map(torch.Tensor.contiguous, results[: site.carries]))
            steps.append(results[site.carries :])
        return [*map(_copy, state), *(torch.stack(column).contiguous() for column in zip(*steps, strict=True))]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def split_scan_inputs(site: Site, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Split a scan's inputs into its state, its sequences, and the other operands."""
    end = site.carries + site.sequences
    return list(inputs[: site.carries]), list(inputs[site.carries : end]), list(inputs[end:])


def _fake_results(key: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    flow = _flows_by_key[key]
    site, body = flow.site, flow.bodies[0]
    state, sequences, others = split_scan_inputs(site, inputs)
    operands = [*state, *(x.new_empty(x.shape[1:]) for x in sequences), *others] if sequences else inputs[1:]
    taken = [node.meta["val"] for node in programs.user_inputs(body)]
    pairs = [pair for old, new in zip(taken, operands, strict=True) for pair in zip(old.shape, new.shape, strict=True)]
    results = list(map(_copy, state))
    for value in (node.meta["val"] for node in programs.user_outputs(body)[site.carries :]):
        sizes = [torch_compat.translated_size(size, pairs) for size in value.shape]
        results.append(inputs[0].new_empty([*(sequences[0].shape[:1] if sequences else ()), *sizes], dtype=value.dtype))
    return results


torch.library.define("etx::control_flow", "(str key, Tensor[] inputs) -> Tensor[]")
torch.library.impl("etx::control_flow", "CPU", _run)
torch.library.register_fake("etx::control_flow", _fake_results)
CALL = torch.ops.etx.control_flow.default
