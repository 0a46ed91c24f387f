"""``qualcomm/half``: keep on the CPU, in float32, each operator that float16 would ruin. The NPU has no float32."""

from __future__ import annotations

from torch.export import ExportedProgram

import etx
from etx.graph import Editor, PassResult, is_float, keep_on_cpu, make_pass, stays_on_cpu, survey_float16
from etx_plugin_qualcomm import operators


def run(program: ExportedProgram, context: etx.Context) -> PassResult:
    def keep(editor: Editor) -> None:
        nodes = [
            node for node in editor.graph.nodes if operators.kind(node) and is_float(node) and not stays_on_cpu(node)
        ]
        survey = survey_float16(program, context, nodes)
        context.largest_outlier = min(context.largest_outlier, survey.largest_outlier)
        if not survey.unbounded.isdisjoint(nodes):
            unknown = ", ".join(node.name for node in survey.unknown_inputs)
            context.note(f"The NPU gets nothing that grows with {unknown}. Show its range with --calibrate.")
        for node in nodes:
            if reason := "--keep-float names it" if context.keeps_float(node) else survey.reason(node):
                keep_on_cpu(node, f"it stays in float32, since {reason}")
                editor.decline(node, reason)

    return make_pass(keep, functional=False)(program, context)
