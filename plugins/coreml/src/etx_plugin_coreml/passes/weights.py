"""``coreml/weights``: store the weights of layers and tables as integers, which Core ML expands to float16.

The weights are only rounded to nearest here. The shared fitting passes then improve on that.
"""

from __future__ import annotations

import torch
import torchao.quantization.pt2e
import torchao.quantization.quant_primitives  # noqa: F401
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, PassResult, arguments, make_pass, packet_name
from etx_plugin_coreml.lowering import nodes
from etx_plugin_coreml.options import Int4Options

_LAYERS = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
# A table with less than this share of the weights, such as that of positions, saves little and is added to every token.
_LEAST_TABLE_SHARE = 0.02
_SMALLEST_SCALE = 2**-40


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    if context.came_quantized:
        message = "The model was quantized already, so the recipe's own quantization was not applied."
        context.warn(message, code="already-quantized")
        return PassResult(program, False)
    return make_pass(_quantize, functional=False)(program, context)


def _quantize(editor: Editor) -> None:
    context, options = editor.context, editor.context.options
    sizes = {node: values.numel() for node, values in editor.constants.items() if values.dim() > 1}
    total, in_linears = sum(sizes.values()), sum(sizes[x] for x in sizes if "linear" in map(packet_name, x.users))
    # Twice as many scales gain about 1 dB, and cost next to nothing if the linears are a small part of the model.
    usual_group = 16 if in_linears < total / 10 else 32
    for weight, values in list(editor.constants.items()):
        readers = [user for user in weight.users if arguments(user).get("weight") is weight]
        kinds = set(map(packet_name, readers))
        is_wanted = getattr(options, "quantize_embeddings", True) and values.numel() >= _LEAST_TABLE_SHARE * total
        has_table = is_wanted or "linear" in kinds
        if not readers or not kinds <= _LAYERS | ({"embedding"} if has_table else set()) or not values.numel():
            continue
        if any(context.keeps_float(node) or context.keeps_on_cpu(node) for node in readers):
            editor.decline(readers[0], "it is kept in float, or on the CPU")
        elif values.dtype != torch.float32 or not values.isfinite().all():
            editor.decline(readers[0], "its weight is not of finite float32 values")
        elif len(readers) < len(weight.users):
            editor.decline(readers[0], "its weight is also read in float, and would be stored twice")
        elif isinstance(options, Int4Options) and kinds == {"linear"} and values.dim() == 2:
            group = (usual_group if options.group_size is None else options.group_size) or values.shape[1]
            if values.shape[1] % group:
                editor.decline(readers[0], "group_size does not divide its width, so it has int8")
            _replace(editor, weight, 0 if values.shape[1] % group else group)
        else:
            _replace(editor, weight, 0)


def _replace(editor: Editor, weight: Node, group: int) -> None:
    """Store the weight as int4 in groups of that size, or with 0 as int8 with a scale for each row."""
    constants, values, (low, high) = editor.constants, editor.constants[weight], (-8, 7) if group else (-127, 127)
    groups = values.reshape(len(values), -1, group or values[0].numel())
    scales = torch.maximum(groups.amax(-1) / high, groups.amin(-1) / low).clamp_min(_SMALLEST_SCALE)
    rounded = (groups / scales[..., None]).round_().clamp_(low, high).to(torch.int8).reshape(values.shape)
    codes, add = constants.add(weight.name, rounded), Builder(min(weight.users))
    steps = constants.add(f"{weight.name}_scales", scales if group else scales.flatten(), is_weight=False)
    if group:
        new = add(torch.ops.torchao.dequantize_affine.default, codes, [1, group], steps, None, torch.int8, low, high)
    else:
        new = add(
            torch.ops.quantized_decomposed.dequantize_per_channel.default, codes, steps, None, 0, low, high, torch.int8
        )
    weight.replace_all_uses_with(new)


def store_as_floats(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    """Expand the weights of the layers that stayed on the CPU, whose kernels take floats."""

    def expand(editor: Editor) -> None:
        for node in filter(nodes.is_weight, list(editor.graph.nodes)):
            if all(source in editor.constants for source in node.all_input_nodes):
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), editor.constants.__getitem__)
                editor.replace(node, editor.constants.add(node.name, node.target(*args, **kwargs)))  # type: ignore[operator]

    is_needed = any(map(nodes.is_weight, program.graph.nodes))
    return make_pass(expand, functional=False)(program, context).program if is_needed else program
