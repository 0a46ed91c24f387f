"""The operator that stands for a fused chain, from the fusing pass until it becomes a table.

Its second argument is the chain as JSON: a list of ``[operator, args, kwargs]``, in which ``{"step": n}`` is the
result of an earlier step, and step 0 is the input. Being text, it survives every tracing and copying of a graph.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

# These say where a tensor lives, not what is in it.
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


def encode(root: Node, chain: Sequence[Node], constant: Callable[[Node], Any]) -> str:
    steps = {node: index for index, node in enumerate([root, *chain])}

    def encoded(value: Any) -> Any:
        if isinstance(value, Node):
            if value in steps:
                return {"step": steps[value]}
            return {"scalar": constant(value).item(), **encoded(constant(value).dtype)}
        return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value

    return json.dumps(
        [
            [
                functional_name(node),
                [encoded(value) for value in node.args],
                {key: encoded(value) for key, value in node.kwargs.items() if key not in _PLACEMENT},
            ]
            for node in chain
        ]
    )


def functional_name(node: Node) -> str:
    """``mul.Tensor``, for ``aten.mul_.Tensor`` too."""
    return str(node.target).removeprefix("aten.").replace("_.", ".")


def evaluate(x: torch.Tensor, chain: str) -> torch.Tensor:
    results = [x]

    def decoded(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "step" in value:
            return results[value["step"]]
        # Tables are computed in float64.
        dtype = x.dtype if value["dtype"] == "float32" else getattr(torch, value["dtype"])
        return torch.tensor(value["scalar"], dtype=dtype) if "scalar" in value else dtype

    for name, args, kwargs in json.loads(chain):
        operator = getattr(torch.ops.aten, name.partition(".")[0])
        results.append(operator(*map(decoded, args), **{key: decoded(value) for key, value in kwargs.items()}))
    return results[-1].to(x.dtype, copy=True)


_library = torch.library.Library("etx_arm", "DEF")
_library.define("pointwise(Tensor x, str chain) -> Tensor")
_library.impl("pointwise", evaluate, "CPU")
torch.library.register_fake("etx_arm::pointwise", lambda x, chain: torch.empty_like(x), lib=_library)

OPERATOR = torch.ops.etx_arm.pointwise.default
