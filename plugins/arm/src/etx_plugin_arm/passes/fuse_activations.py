"""``arm/fuse-activations``: a chain of pointwise operators of one tensor, as one operator that becomes a table.

Unfused, each link is quantized on its own, which costs cycles and accuracy, and some links leave the NPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Constants, Editor, PassResult, make_pass, same_size, short_name
from etx_plugin_arm.quantization import pointwise

# Operators by name. These are pointwise, though torch does not tag them so.
_UNTAGGED = {
    *("hardtanh", "relu6", "hardsigmoid", "hardswish", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu"),
    *("mish", "softplus", "log_sigmoid", "softshrink", "hardshrink", "threshold", "where", "masked_fill", "rsub"),
    *("square", "clip", "floor_divide", "divide", "multiply", "subtract", "negative", "absolute", "special_expit"),
    *("special_erf", "special_erfc", "zeros_like", "ones_like", "full_like", "to", "type_as", "__and__", "__or__"),
}
_COPIES = {"clone", "dropout", "contiguous", "alias", "detach", "lift_fresh_copy"}
_CLAMPS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip"}
# Alone, each of these is as cheap as a table, or becomes one anyway.
_CHEAP_ALONE = {
    *("add", "sub", "mul", "div", "neg", "abs", "to", "type_as", "zeros_like", "ones_like", "full_like"),
    *("ceil", "floor", "erf", "exp", "log", "reciprocal", "rsqrt", "sigmoid", "sin", "cos", "tanh", "hardsigmoid"),
    *("hardswish", "gelu", "silu", "elu"),
}
_WEIGHTED = ("conv", "linear", "batch_norm")
_MAX_RANK = 6

Constant = Callable[[Node], torch.Tensor | None]


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    if "arm/insert-table" not in context.passes or not context.recipe.startswith("arm/") or "fp32" in context.recipe:
        reason = "it needs a quantized Arm recipe and arm/insert-table"
        context.note(f"arm/fuse-activations did nothing: {reason}.")
        return PassResult(program, False, [reason])
    return make_pass(_fuse, functional=False)(program, context)


def _fuse(editor: Editor) -> None:
    graph, context, constant = editor.graph, editor.context, _scalars(editor.constants)
    position = {node: index for index, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    for last in reversed(position):
        found = None if last in taken or not _is_float32(last) else _longest_chain(last, constant, position)
        if found is None or not _is_worth_a_table(found[1]):
            continue
        root, chain = found
        if any(context.keeps_float(node) or context.keeps_on_cpu(node) for node in chain):
            editor.decline(last, "--keep-float or --keep-on-cpu names a part of the chain")
            continue
        if not editor.may_change(last):
            continue
        with graph.inserting_after(last):
            fused = graph.call_function(pointwise.OPERATOR, (root, pointwise.encode(root, chain, constant)))
        # It belongs to the modules of all its links, so that int16_modules can name any of them.
        stacks = [node.meta.get("nn_module_stack") or {} for node in chain]
        fused.meta["nn_module_stack"] = {key: value for stack in stacks for key, value in stack.items()}
        fused.meta["val"] = last.meta["val"]
        last.replace_all_uses_with(fused)
        for node in reversed(chain):
            graph.erase_node(node)
        taken.update(chain)


def _longest_chain(last: Node, constant: Constant, position: dict[Node, int]) -> tuple[Node, list[Node]] | None:
    """Walk back from ``last``, latest node first, and keep the last point at which one tensor fed everything."""
    chain: list[Node] = []
    sources, best = {last}, None
    while sources:
        node = max(sources, key=position.__getitem__)
        is_private = node is last or all(user in chain for user in node.users)
        if not is_private or not _is_pointwise(node) or _is_free(node):
            break
        chain.insert(0, node)
        sources = (sources - {node}) | {source for source in node.all_input_nodes if constant(source) is None}
        if len(sources) == 1:
            (root,) = sources
            shape = last.meta["val"].shape
            if _is_float32(root) and root.meta["val"].shape == shape and 0 < len(shape) <= _MAX_RANK:
                best = root, list(chain)
    return best


def _name(node: Node) -> str:
    return short_name(node) if str(node.target).startswith("aten.") else ""


def _is_float32(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _is_pointwise(node: Node) -> bool:
    if not _name(node) or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    if not all(isinstance(value, Node | int | float | str | torch.dtype | None) for value in node.args):
        return False
    tags = getattr(node.target, "tags", ())
    is_random = torch.Tag.nondeterministic_seeded in tags
    return _name(node) in _UNTAGGED | _COPIES or (torch.Tag.pointwise in tags and not is_random)


def _is_free(node: Node) -> bool:
    """A clamp that its convolution or linear does for nothing, and that narrows the range of what follows."""
    if _name(node) not in _CLAMPS:
        return False
    source = node.all_input_nodes[0]
    return len(source.users) == 1 and _name(source).startswith(_WEIGHTED)


def _is_worth_a_table(chain: list[Node]) -> bool:
    names = [_name(node) for node in chain if _name(node) not in _COPIES]
    return not set(names) <= _CLAMPS and (len(names) > 1 or names[0] not in _CHEAP_ALONE)


def _scalars(constants: Constants) -> Constant:
    """A function that gives the value of a node which is one fixed number, and None for any other node."""

    @functools.cache
    def constant(node: Node) -> torch.Tensor | None:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or not same_size(value.numel(), 1):
            return None
        if node.op == "placeholder":
            return constants.get(node)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not _name(node) or is_random or any(constant(source) is None for source in node.all_input_nodes):
            return None
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: torch.clone(constant(source)))  # type: ignore[arg-type]
        return node.target(*args, **kwargs)  # type: ignore[operator]

    return constant
