"""Switch a graph between training and eval mode. In a graph, the mode is an argument of each operator."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from etx._compat import torch_compat
from etx.errors import UsageError
from etx.graph.nodes import arguments, calls, op_name, set_argument


def _mode_arguments(module: GraphModule) -> Iterator[tuple[Node, str]]:
    for node in calls(module):
        schema = torch_compat.schema(node)
        for name in (argument.name for argument in schema.arguments) if schema else ():
            if name in ("train", "training", "use_input_stats"):
                # A norm layer that keeps no statistics uses the batch's own in both modes.
                if "norm" not in schema.name or arguments(node).get("running_mean") is not None:
                    yield node, name


def set_training(module: GraphModule, training: bool) -> None:
    for node, name in _mode_arguments(module):
        set_argument(node, name, training)
    _recompile(module)


def to_eval(module: GraphModule) -> list[Node]:
    """Put a graph in eval mode, and return the nodes that were in training mode."""
    changed = [node for node, name in _mode_arguments(module) if arguments(node).get(name)]
    if any("legit_functional" in op_name(node) for node in changed):
        raise UsageError(
            "The program was exported in training mode and then decomposed, which cannot be undone.",
            "Call model.eval() before torch.export.export.",
            code="unsupported-model",
        )
    for node in list(calls(module)):
        if "scaled_dot_product" in op_name(node) and arguments(node).get("dropout_p"):
            set_argument(node, "dropout_p", 0.0)
            changed.append(node)
        elif node.target is torch.ops.aten.add_.Tensor and str(node.args[0]).endswith("num_batches_tracked"):
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
    set_training(module, False)
    return changed


def _recompile(module: GraphModule) -> None:
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            submodule.recompile()
