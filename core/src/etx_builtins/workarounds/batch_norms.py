"""Fold or replace the batch norms that torchao or a backend would fold wrongly.

torchao overwrites the layer's weight even if other nodes read that weight or the layer's result, and it drops the
second of two norms. The backends give all calls of a layer the norm of the first call. A detector's frozen norm is a
product and a sum, and would be quantized as two more operators.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node
from torch.nn.utils import fuse_conv_bn_weights

from etx._compat import torch_compat
from etx.errors import boundary
from etx.graph import Match, Rule, arguments, is_tensor, make_pass, op_name, programs, shape
from etx.graph.layers import channel_axis, fold_into_layer, layer_weights
from etx.job.method import Method
from etx.job.recorder import Recorder
from etx.spec.context import Context
from etx.spec.recipe import QuantizationRecipe

aten = torch.ops.aten
_STEP = "folding batch norms"
# The second form replaces the first once in-place writes are removed, as in a model with state.
_NORMS = (aten.batch_norm.default, torch_compat.FUNCTIONAL_BATCH_NORM)
_PARAMETERS = ("running_mean", "running_var", "weight", "bias")
_LAYERS = ("aten.linear.", "aten.conv1d.", "aten.conv2d.", "aten.conv3d.", "aten.conv_transpose")


def fold(method: Method, recipe: QuantizationRecipe | None, context: Context, recorder: Recorder) -> Method:
    """Fold the batch norms that are at risk, and return the method.

    If the method will be quantized, all are folded here, where verification can tell a fault from a loss of precision.
    """
    nodes, will_quantize = method.program.graph.nodes, bool(recipe and recipe.quantizers)
    if not any(node.target in _NORMS or (will_quantize and _may_be_frozen(node)) for node in nodes):
        return method
    if recipe and recipe.is_qat:
        rules = [Rule(_NORMS, _untie, where=_is_tied)]
    else:
        rules = [Rule(_NORMS, _replace, where=functools.partial(_is_at_risk, will_quantize=will_quantize))]
        rules += [Rule(aten.add.Tensor, _fold_frozen, where=_is_frozen)] if will_quantize else []
    with boundary(f"{_STEP.capitalize()} failed", code="pass-failed"):
        result = make_pass(*rules, functional=False)(method.program, context)
        programs.repair(result.program)
    return method.record_stage(_STEP, result.program, recorder) if result.changed else method


def _may_be_frozen(node: Any) -> bool:
    """Tell whether the node computes ``convolution(x) * a + b``."""
    if node.target is not aten.add.Tensor or getattr(node.args[0], "target", None) is not aten.mul.Tensor:
        return False
    return isinstance(layer := node.args[0].args[0], Node) and op_name(layer).startswith("aten.conv")


def _is_frozen(match: Match) -> bool:
    if not _may_be_frozen(match.node) or match["alpha"] != 1:
        return False
    product, shift = match["self"], match["other"]
    layer, scale = product.args
    if not (weights := layer_weights(layer, match.constants)) or len(layer.users) + len(product.users) > 2:
        return False
    channels = (len(weights[0]), *[1] * (-1 - channel_axis(layer)))
    values = [match.constants.get(node) for node in (scale, shift)]
    return all(
        value is not None and value.dtype == torch.float32 and value.shape in (channels, (1, *channels))
        for value in values
    ) and len(shape(layer)) == len(shape(match.node))


def _fold_frozen(match: Match) -> Node | None:
    (layer, scale), constants = match["self"].args, match.constants
    return layer if fold_into_layer(layer, constants, constants[scale], constants[match["other"]]) else None


def _weights(match: Match) -> dict[str, Node]:
    """Return the weight and bias of the layer before the norm.

    The result is empty without a layer or constant weights.
    """
    given = arguments(match["input"]) if op_name(match["input"]).startswith(_LAYERS) else {}
    found = {name: given[name] for name in ("weight", "bias") if given.get(name) is not None}
    return found if all(node in match.constants for node in found.values()) else {}


def _is_tied(match: Match) -> bool:
    return any(len(node.users) > 1 for node in _weights(match).values())


def _is_transposed(layer: Node) -> bool:
    return "transpose" in op_name(layer)


def _can_fold(match: Match) -> bool:
    layer, weights = match["input"], _weights(match)
    if not weights or len(layer.users) > 1 or (_is_transposed(layer) and arguments(layer)["groups"] > 1):
        return False
    return len(shape(layer)) == len(shape(weights["weight"]))  # Otherwise the norm has other channels than the layer.


def _is_at_risk(match: Match, will_quantize: bool) -> bool:
    is_fixed = all(match[name] is None or match[name] in match.constants for name in _PARAMETERS)
    if match.arguments.get("training") or not (is_fixed and op_name(match["input"]).startswith(_LAYERS)):
        return False
    return will_quantize or _is_tied(match) or not _can_fold(match)


def _untie(match: Match) -> None:
    """Give the layer its own copy of its weights. Training needs the norm, and folds it afterwards."""
    copies = {name: match.constants[node].clone() for name, node in _weights(match).items()}
    _set_weights(match, copies, trainable=True)


def _replace(match: Match) -> None:
    norm, editor = match.node, match.editor
    results = [norm] if is_tensor(norm) else [item for item in norm.users if item.args[1] == 0]
    if all(map(editor.may_change, results)):
        new = _without_norm(match)
        for result in results:
            editor.replace(result, new)
        if not is_tensor(norm) and not norm.users:
            editor.graph.erase_node(norm)  # The next norm counts the layer's users.


def _without_norm(match: Match) -> Node:
    """Fold the norm into its layer if possible, or else insert other operators. Return the node with the result."""
    if _can_fold(match):
        old = {name: match.constants[node] for name, node in _weights(match).items()}
        weight, bias = _fused(match, old["weight"], old.get("bias"), _is_transposed(match["input"]))
        if weight.isfinite().all() and bias.isfinite().all():
            _set_weights(match, {"weight": weight, "bias": bias})
            return match["input"]
    return _insert_as_operators(match)


def _insert_as_operators(match: Match) -> Node:
    """Compute the norm as a depthwise convolution if one of that rank exists, and otherwise as a product and a sum.

    With a convolution, each channel gets its own scale when it is quantized.
    """
    x = match["input"]
    channels, *places = shape(x)[1:]
    constant = functools.partial(match.constants.add, match.node.name, is_weight=False)
    scale, shift = _fused(match, torch.ones(channels, 1, dtype=x.meta["val"].dtype), None)
    ones = [1] * len(places)
    if convolution := {1: aten.conv1d.default, 2: aten.conv2d.default}.get(len(places)):
        weight = constant(scale.reshape(-1, 1, *ones))
        return match.add(convolution, x, weight, constant(shift), ones, [0] * len(ones), ones, channels)
    scaled = match.add(aten.mul.Tensor, x, constant(scale.reshape(-1, *ones)))
    return match.add(aten.add.Tensor, scaled, constant(shift.reshape(-1, *ones)))


def _fused(
    match: Match, weight: torch.Tensor, bias: torch.Tensor | None, transposed: bool = False
) -> list[torch.Tensor]:
    norm: list[Any] = [match.constants.get(match[name]) for name in _PARAMETERS]
    fused = fuse_conv_bn_weights(weight, bias, norm[0], norm[1], match["eps"], norm[2], norm[3], transposed)
    return [tensor.detach() for tensor in fused]


def _set_weights(match: Match, tensors: dict[str, torch.Tensor], trainable: bool = False) -> None:
    layer = match["input"]
    given = arguments(layer)
    names = {"weight": given["weight"].name, "bias": f"{given['weight'].name}_bias"}
    new = {key: match.constants.add(names[key], tensor, trainable=trainable) for key, tensor in tensors.items()}
    layer.args, layer.kwargs = tuple((given | new).values()), {}
