"""``common/missing-kernels``: build each operator that has no kernel in ExecuTorch's runtime from those that do."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, Editor, PassResult, arguments, make_pass, op_name, trace
from etx_plugin_common.substitutes import experts, formulas, ordering, pooling, regions

_SUBSTITUTES = {
    name: function
    for module in (experts, formulas, ordering, pooling, regions)
    for name, function in module.SUBSTITUTES.items()
}


def _substitute(editor: Editor) -> None:
    for node in [node for node in editor.graph.nodes if op_name(node) in _SUBSTITUTES and node.users]:
        # Indices and counts must be exact, and quantization would round them.
        add = Builder(node, prefer_float=op_name(node) not in experts.SUBSTITUTES)
        result = trace(add, editor.constants, _SUBSTITUTES[op_name(node)], **arguments(node))
        if isinstance(result, Node):
            editor.replace(node, result)
            continue
        for item in [item for item in node.users if item.users]:
            if (new := result[item.args[1]]) is None:
                editor.decline(node, "its indices are read")
            else:
                editor.replace(item, new)


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    if not any(op_name(node) in _SUBSTITUTES for node in program.graph.nodes):
        return PassResult(program, False)
    return make_pass(_substitute, functional=not context.will_train)(program, context)
