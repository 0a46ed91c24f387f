"""The passes that ExecuTorch runs on each of XNNPACK's partitions, with their faults mended."""

from __future__ import annotations

import math
from typing import Any

from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import OutputMinMax
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_dynamic_qdq, is_tagged_as_implicit_q_dq
from torch.fx import Graph, GraphModule, Node

import etx
from etx.graph import arguments, is_tensor, shape
from etx_plugin_xnnpack import _compat

edge = _compat.edge


class Layouts(_compat.ChannelsLastTaggedReshapePass):
    """The choice between channels first and channels last.

    A value that is quantized as the program runs changes its layout before that. ExecuTorch would do it too late for
    a linear, and in 1.5 at the start of the partition for a convolution, however much lies between.
    """

    def call(self, graph_module: GraphModule) -> Any:
        _quantize_for_each_convolution(graph_module.graph)
        base = _compat.ChannelsLastTaggedReshapePass
        # ExecuTorch reads the layout of a quantized input from its first row, and a single number has none.
        with (
            etx.patch(base, "is_nhwc_node", lambda is_last, node: not _is_one_number(node) and is_last(node)),
            etx.patch(base, "is_nchw_node", lambda is_first, node: _is_one_number(node) or is_first(node)),
        ):
            return super().call(graph_module)

    def requires_nhwc_input(self, node: Node) -> bool:
        return super().requires_nhwc_input(node) or _quantizes_for(edge.convolution.default, node)

    def requires_nchw_inputs(self, node: Node) -> bool:
        """XNNPACK's softmax is over whichever axis is last in memory."""
        is_softmax = node.target == _compat.EDGE_SOFTMAX
        return is_softmax or super().requires_nchw_inputs(node) or _quantizes_for(edge.linear.default, node)

    def insert_copy_q_dq(self, graph_module: GraphModule, before: Node, after: Node, copy: Node, q_params: Any) -> None:
        """ExecuTorch gives the new layout to every reader of ``before``, even those that have settled on the old."""
        others = [reader for reader in before.users if reader not in (copy, after)]
        if settled := [reader for reader in others if reader < after or reader.op == "output"]:
            with graph_module.graph.inserting_before(before):
                kept = graph_module.graph.node_copy(before)
            for reader in settled:
                reader.replace_input_with(before, kept)
        super().insert_copy_q_dq(graph_module, before, after, copy, q_params)


class MergedLayouts(Layouts):
    """Each permute comes after the conversion from channels last, where the two can be merged."""

    def requires_nchw_inputs(self, node: Node) -> bool:
        return node.target == edge.permute_copy.default or super().requires_nchw_inputs(node)


class FusedClamps(_compat.FuseActivationPass):
    """ExecuTorch's pass lets the second of two clamps in a row take the place of the first."""

    def call(self, graph_module: GraphModule) -> Any:
        for node in graph_module.graph.find_nodes(op="call_function", target=edge.hardtanh.default):
            node.args, node.kwargs = tuple(arguments(node).values()), {}  # It cannot be serialized with one bound.
        return super().call(graph_module)

    def get_output_min_max_from_activation(self, activation_node: Node) -> Any:
        given = arguments(activation_node)
        low, high = given.get("min_val", 0.0), given.get("max_val", math.inf)
        earlier = self.get_fused_activation(activation_node.args[0])
        ends = [float(end) for end in vars(earlier).values()] if earlier else (-math.inf, math.inf)
        ends = [min(max(end, low), high) for end in ends]
        return OutputMinMax(*(f"{end:+}" if math.isinf(end) else end for end in ends))


class NormsInARow(_compat.DecomposeBatchNorm):
    """ExecuTorch's pass gives its convolution no value, and then asks for one if a second batch norm follows."""

    def decompose_node(self, node: Node, graph_module: GraphModule) -> None:
        value = node.all_input_nodes[0].meta["val"]
        super().decompose_node(node, graph_module)
        for other in graph_module.graph.nodes:
            if other.op == "call_function":
                other.meta.setdefault("val", value)  # The pass ends by tracing the graph again.


class FloatPads(_compat.InsertPadQDQPass):
    """ExecuTorch's pass gives integers to the result of any pad after a dequantize, even one that reads floats."""

    def call(self, graph_module: GraphModule) -> Any:
        pads = graph_module.graph.find_nodes(op="call_function", target=edge.constant_pad_nd.default)
        hidden = [pad for pad in pads if not is_tagged_as_implicit_q_dq(pad.args[0])]
        for pad in hidden:
            pad.target = edge.clone.default  # Any operator that the base class passes over.
        result = super().call(graph_module)
        for pad in hidden:
            pad.target = edge.constant_pad_nd.default
        graph_module.recompile()
        return result


class LineConvolutions(_compat.Conv1dUnsqueezePass):
    """1-D convolutions as 2-D ones."""

    def insert_q_dq_pair(self, graph: Graph, anchor: Node, q_params: Any) -> None:
        """ExecuTorch gives integers to a float convolution too, if a quantized layer is next to it."""
        convolution = anchor if anchor.target == edge.convolution.default else next(iter(anchor.users))
        if is_dequant(convolution.args[1]):
            super().insert_q_dq_pair(graph, anchor, q_params)

    def unsqueeze_kernel_weights(self, kernel_node: Node) -> None:
        """ExecuTorch knows such a convolution by its weight, so that must not change before its last use."""
        readers = [reader for user in kernel_node.users for reader in (user.users if is_dequant(user) else [user])]
        if sum(len(arguments(reader).get("stride", ())) == 1 for reader in readers) == 1:
            super().unsqueeze_kernel_weights(kernel_node)


def replacements(merge_transposes: bool) -> dict[type, type]:
    return {
        _compat.ChannelsLastTaggedReshapePass: MergedLayouts if merge_transposes else Layouts,
        _compat.FuseActivationPass: FusedClamps,
        _compat.DecomposeBatchNorm: NormsInARow,
        _compat.InsertPadQDQPass: FloatPads,
        _compat.Conv1dUnsqueezePass: LineConvolutions,
        _compat.RemoveCloneOps: _compat.DistinctOutputs,
    }


def _is_one_number(node: Node) -> bool:
    return is_dequant(node) and is_tensor(node) and not shape(node)


def _quantizes_for(layer: Any, node: Node, depth: int = 4) -> bool:
    name = getattr(node.target, "__name__", "")
    if depth == 4 and not ("choose_qparams" in name or (".quantize_" in name and is_dynamic_qdq(node))):
        return False
    return node.target == layer or (
        depth > 0
        and (depth == 4 or "quantize" in name or name == "getitem")
        and any(_quantizes_for(layer, user, depth - 1) for user in node.users)
    )


def _quantize_for_each_convolution(graph: Graph) -> None:
    """XNNPACK computes wrongly when a convolution shares an input that was quantized as the program runs."""
    for convolution in graph.find_nodes(op="call_function", target=edge.convolution.default):
        dequantize = convolution.all_input_nodes[0]
        if is_dequant(dequantize) and is_dynamic_qdq(dequantize):
            quantize = dequantize.all_input_nodes[0]
            if len(dequantize.users) > 1 or len(quantize.users) > 1:
                source = quantize.all_input_nodes[0]
                with graph.inserting_before(convolution):
                    convolution.update_arg(0, _copied(dequantize, {source: source}))


def _copied(node: Node, copies: dict[Node, Node]) -> Node:
    """With all that it is computed from, back to the nodes in ``copies``."""
    if node not in copies:
        copies[node] = node.graph.node_copy(node, lambda source: _copied(source, copies))
    return copies[node]
