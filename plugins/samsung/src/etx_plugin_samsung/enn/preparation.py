"""What happens to a graph just before ENN's partitioner, and so before its forecast too."""

from __future__ import annotations

from torch.export import ExportedProgram

from etx_plugin_samsung import _compat


def prepare(program: ExportedProgram) -> ExportedProgram:
    """Give each dequantize a quantize of its own, so that the two stay in one partition.

    ENN's lowering takes every tensor that crosses a partition's edge for a float, and fails on an integer one.
    """
    graph = program.graph
    for node in [
        node for node in graph.nodes if str(node.target).startswith("quantized_decomposed.quantize_per_tensor")
    ]:
        for user in list(node.users)[1:]:
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.node_copy(node))
    program.graph_module.recompile()
    return _compat.run_export_passes(program)
