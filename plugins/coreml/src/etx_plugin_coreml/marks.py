"""The passes tell the lowering what they found through these marks, which survive retracing."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

# The operator must be computed in float32.
FLOAT32 = "coreml_float32"
# The reason why Core ML must not get the operator.
REFUSAL = "coreml_refusal"
# The buffer may become Core ML's state.
STATE = "coreml_state"


def put(node: Node, name: str, value: bool | str = True) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), name: value}


def get(node: Node, name: str) -> Any:
    return node.meta.get("custom", {}).get(name)
