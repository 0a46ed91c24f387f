"""Lower the preview for the host.

Portable kernels do the work, but on a large convolution they take seconds, so those layers go to XNNPACK: in
integers where its kernels fit Samsung's quantization, and otherwise in float, on the dequantized weights.
"""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.transforms.utils import create_constant_placeholder, get_param_tensor, is_param_node
from executorch.backends.xnnpack.partition.config.gemm_configs import ConvolutionConfig
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

import etx
from etx_plugin_samsung import _compat
from etx_plugin_samsung.enn.hazards import name_of

_LARGE_MULTIPLICATIONS = 1_000_000


def _is_large(node: Node) -> bool:
    if node.target is not _compat.edge.aten.convolution.default:
        return False
    return bool(node.meta["val"].numel() * node.all_input_nodes[1].meta["val"][0].numel() > _LARGE_MULTIPLICATIONS)


class _LargeConvolutions(ConvolutionConfig):
    def check_constraints(self, node: Node, ep: ExportedProgram) -> bool:
        return _is_large(node) and super().check_constraints(node, ep)


def _dequantize_misfits(method: str, program: ExportedProgram) -> ExportedProgram:
    for node in filter(_is_large, list(program.graph.nodes)):
        weight = node.all_input_nodes[1]
        is_stored = "dequantize" in name_of(weight) and all(is_param_node(program, n) for n in weight.all_input_nodes)
        if not is_stored or _fits_integer_kernels(node, weight):
            continue
        args, kwargs = torch.fx.map_arg((weight.args, weight.kwargs), lambda source: get_param_tensor(program, source))
        values = weight.target(*args, **kwargs)  # type: ignore[operator]
        with program.graph.inserting_before(next(iter(program.graph.nodes))):
            name = f"b_{node.name}_dequantized"
            node.update_arg(
                1, create_constant_placeholder(program, program.graph, name, InputKind.BUFFER, values, True)
            )
    program.graph.eliminate_dead_code()
    return program


def _fits_integer_kernels(node: Node, weight: Node) -> bool:
    """Per tensor, Samsung's weights have a zero point, which XNNPACK would ignore."""
    users: Any = list(node.users)
    if len(users) == 1 and name_of(users[0]) in ("aten.relu.default", "aten.hardtanh.default"):
        users = list(users[0].users)
    is_between = "dequantize_per_tensor" in name_of(node.all_input_nodes[0]) and len(users) == 1
    return is_between and ".quantize_per" in name_of(users[0]) and "per_channel" in name_of(weight) and not node.args[6]


def lowering(on_phone: bool) -> etx.LoweringRecipe:
    """The phone's runner has no XNNPACK."""
    return etx.LoweringRecipe(
        partitioners=None if on_phone else [XnnpackPartitioner(configs=[_LargeConvolutions])],
        edge_transform_passes=None if on_phone else [_dequantize_misfits],
        edge_compile_config=_compat.edge_config(),
        static_shapes=True,
        may_fall_back=True,
    )
