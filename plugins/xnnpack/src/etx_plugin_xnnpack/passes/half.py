"""``xnnpack/half``: layers in float16, between casts, where the samples show that it is safe.

Products go first: linears, convolutions and attention's. Other operators follow the tensors that they read, so a
residual stream that began in float32 stays so. In a quantized recipe the products that are left are attention's, and
they and GELU are taken only for a processor on which that is cheaper.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import (
    Builder,
    Editor,
    Float16Survey,
    PassResult,
    arguments,
    grows_with_inputs,
    is_float,
    is_tensor,
    make_pass,
    packet_name,
    shape,
    survey_float16,
    written,
)
from etx_plugin_xnnpack import _compat, costs
from etx_plugin_xnnpack.options import QuantizedOptions

aten = torch.ops.aten
_LAYERS = {"linear", "conv1d", "conv2d", "conv_transpose2d", "embedding"}
_PRODUCTS = {"bmm", "matmul"}
_FOLLOWERS = {
    *("add", "sub", "mul", "div", "maximum", "minimum", "abs", "neg", "softmax"),
    *("relu", "relu6", "hardtanh", "clamp", "leaky_relu", "gelu", "sigmoid", "tanh", "silu", "hardswish"),
    *("max_pool2d", "upsample_bilinear2d", "cat", "slice", "pad", "permute", "transpose", "contiguous", "clone"),
    *("reshape", "flatten", "squeeze", "unsqueeze"),
}


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    is_quantized = isinstance(context.options, QuantizedOptions)
    if is_quantized and (context.came_quantized or not costs.pays(context.options, lambda cost: cost.half)):
        return PassResult(program, False)
    leaders = _PRODUCTS | ({"gelu"} if is_quantized else _LAYERS)
    if not is_quantized:
        program = make_pass()(program, context).program  # Without in-place operators and dropout.

    def rewrite(editor: Editor) -> None:
        nodes = [node for node in editor.graph.nodes if packet_name(node) in leaders | _FOLLOWERS]
        nodes = [node for node in nodes if _has_a_kernel(node, editor) and not _is_kept(node, context)]
        if is_quantized:  # Its user did not ask for float16, so no input may make it overflow.
            unbounded = grows_with_inputs(program)
            nodes = [node for node in nodes if not unbounded.intersection(node.all_input_nodes)]
        if not any(packet_name(node) in leaders for node in nodes):
            return
        survey = survey_float16(program, context, nodes, adds_in_float16=True)
        if any(packet_name(node) in leaders and node in survey.unbounded for node in nodes):
            names = ", ".join(node.name for node in survey.unknown_inputs)
            context.note(
                f"No sample shows the range of {names}, so the layers that it reaches before a norm stay in float32. "
                "Give real inputs with --calibrate."
            )
        chosen = _chosen(nodes, leaders, survey, editor)
        _convert(chosen, editor)
        if chosen and not is_quantized:
            context.largest_outlier = min(context.largest_outlier, survey.largest_outlier)

    result = make_pass(rewrite, functional=False)(program, context)
    if not is_quantized:  # It runs on each method, and on each body of a branch or a loop.
        context.state["xnnpack/halved"] = context.state.get("xnnpack/halved") or result.changed
    return result


def _is_kept(node: Node, context: etx.Context) -> bool:
    """A cast is a copy, which would not see a later write to its source."""
    is_written = any(item in written(user) for item in (node, *node.all_input_nodes) for user in item.users)
    return is_written or context.keeps_float(node) or context.keeps_on_cpu(node)


def _floats(node: Node) -> list[Node]:
    return [item for item in node.all_input_nodes if is_float(item)]


def _has_a_kernel(node: Node, editor: Editor) -> bool:
    given, constants = arguments(node), editor.constants
    if not is_tensor(node) or {item.meta["val"].dtype for item in (node, *_floats(node))} != {torch.float32}:
        return False
    if packet_name(node) in _LAYERS:
        return given["weight"] in constants and given.get("bias") in (None, *constants)
    if packet_name(node) in _PRODUCTS:
        return all(len(shape(item)) > 1 for item in node.all_input_nodes)
    numbers = [value for value in given.values() if isinstance(value, float)]
    numbers += [float(constants[item]) for item in _floats(node) if item in constants and constants[item].numel() == 1]
    if not all(map(math.isfinite, numbers)):
        return False
    # A divisor may be too small for float16.
    is_ratio = packet_name(node) == "div" and isinstance(given["other"], Node) and given["other"] not in constants
    has_integers = len(_floats(node)) < sum(map(is_tensor, node.all_input_nodes))
    return not (is_ratio or has_integers or given.get("dtype") or given.get("rounding_mode"))


def _chosen(nodes: Sequence[Node], leaders: set[str], survey: Float16Survey, editor: Editor) -> list[Node]:
    chosen = dict[Node, None]()
    for node in nodes:
        data = [item for item in _floats(node) if item not in editor.constants]
        if packet_name(node) not in leaders:
            # A smaller operand, such as a mask or a gate, is cheap to cast.
            sizes = {item: math.prod(size if isinstance(size, int) else 2**20 for size in shape(item)) for item in data}
            if not data or not all(item in chosen for item in data if sizes[item] == max(sizes.values())):
                continue
        if reason := survey.reason(node):
            editor.decline(node, reason)
        elif editor.may_change(node):
            chosen[node] = None
    return list(chosen)


def _convert(nodes: Sequence[Node], editor: Editor) -> None:
    halves: dict[Node, Node] = {}

    def in_half(add: Builder, source: Node) -> Any:
        if source not in halves and is_tensor(source) and source.meta["val"].is_floating_point():
            if source in editor.constants:
                halves[source] = editor.constants.add(source.name, editor.constants[source].half())
            else:
                halves[source] = add(_compat.ATEN_CAST, source, dtype=torch.float16)
        return halves.get(source, source)

    for node in nodes:
        add = Builder(node)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), functools.partial(in_half, add))
        result = add(node.target, *args, **kwargs)
        widened = add(_compat.ATEN_CAST, result, dtype=torch.float32)
        editor.replace(node, widened)
        halves[widened] = result
