"""Make a quantized operator that has stayed on the CPU saturate, as it does in the quantized graph.

It runs in float32, which only gains accuracy. But verification holds a program to the quantized graph also for inputs
far outside the calibrated ranges.
"""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Builder, is_float, make_pass, op_name
from etx_plugin_qualcomm import operators
from etx_plugin_qualcomm._compat import edge
from etx_plugin_qualcomm.lowering import encodings
from etx_plugin_qualcomm.lowering.encodings import Encoding


def saturate(program: ExportedProgram, context: etx.Context) -> ExportedProgram:
    held: dict[Node, Encoding] = {}

    def clamp(source: Node, reader: Node, encoding: Encoding) -> None:
        if held.get(source) != encoding and op_name(reader) != "executorch_call_delegate":
            held[clamped := Builder(reader)(edge.clamp.default, source, *encoding.ends)] = encoding
            reader.replace_input_with(source, clamped)

    for node in list(program.graph.nodes):
        known, name = encodings.of(node), operators.kind(node)
        if name == "getitem" and known.result and op_name(node.all_input_nodes[0]) == "executorch_call_delegate":
            held[node] = known.result
        elif name and name not in operators.VIEWS and len(known.inputs) == len(operands := encodings.operands(node)):
            for source, encoding in dict(zip(operands, known.inputs, strict=True)).items():
                if encoding:
                    clamp(source, node, encoding)
            results = [node] if is_float(node) else [user for user in node.users if is_float(user)]
            for result, reader in [(item, user) for item in results for user in item.users] if known.result else ():
                clamp(result, reader, known.result)  # type: ignore[arg-type]
    return make_pass(functional=False)(program, context).program if held else program
