"""Operators that ENN takes by name, with an argument that its builder does not honour."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch.export import ExportedProgram
from torch.fx import Node

from etx.graph import module_name
from etx_plugin_samsung import _compat
from etx_plugin_samsung.enn import support

Effect = Literal["wrong", "inexact", "fails", "refused"]


@dataclass(frozen=True)
class Hazard:
    """``word`` is in the source of a builder that knows of the argument. It refuses the node, or fails on it.

    ``if_ignored`` is the effect of a builder without that word, or None if such a builder honours the argument.
    """

    operators: tuple[str, ...]
    applies: Callable[[Node], Any]
    what: str
    word: str
    if_ignored: Effect | None
    remedy: str


def _argument(node: Node, position: int, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else default


_HAZARDS = [
    Hazard(
        ("aten.add.Tensor", "aten.sub.Tensor"),
        lambda node: node.kwargs.get("alpha", 1) != 1,
        "alpha",
        "alpha",
        "wrong",
        "The pass samsung/expand-alpha rewrites it, and is on by default in the samsung/enn recipes.",
    ),
    Hazard(
        ("aten.gelu.default",),
        lambda node: node.kwargs.get("approximate", "none") != "none",
        "the tanh approximation",
        "approximate",
        "inexact",
        "The two forms differ by less than 0.001.",
    ),
    Hazard(
        ("aten.convolution.default",),
        lambda node: node.args[6] and any(node.args[7]),  # type: ignore[arg-type]
        "output_padding",
        "output_padding",
        "inexact",
        "Verify on a device, or pad in a step of its own.",
    ),
    Hazard(
        ("aten.max_pool2d.default", "aten.avg_pool2d.default"),
        lambda node: _argument(node, 5 if "max" in name_of(node) else 4),
        "ceil_mode",
        "not ceil_mode",
        None,
        "Pad the input instead.",
    ),
    Hazard(
        ("aten.constant_pad_nd.default",),
        lambda node: _argument(node, 2, 0) != 0,
        "a padding value other than 0",
        "padding_value == 0",
        None,
        "Pad with 0.",
    ),
]


@dataclass(frozen=True)
class Finding:
    node: Node
    hazard: Hazard
    effect: Effect

    @property
    def message(self) -> str:
        outcome = {
            "wrong": "ENN would ignore it, and compute a wrong result",
            "inexact": "ENN would ignore it, so its result may be wrong",
            "fails": "lowering to ENN would fail",
            "refused": "ENN would leave it to the CPU",
        }[self.effect]
        return f"{name_of(self.node)} in {module_name(self.node)} has {self.hazard.what}: {outcome}."


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def find(edge_program: ExportedProgram) -> Iterator[Finding]:
    builders = support.read().builders
    for node in edge_program.graph.nodes:
        for hazard in _HAZARDS:
            if name_of(node) in hazard.operators and hazard.applies(node):
                if hazard.word in builders.get(name_of(node), ""):
                    yield Finding(node, hazard, "refused" if _compat.HAS_PASS_MANAGER else "fails")
                elif hazard.if_ignored:
                    yield Finding(node, hazard, hazard.if_ignored)
