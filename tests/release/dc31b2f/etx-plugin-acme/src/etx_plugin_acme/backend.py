"""Compile one partition. The bytes go into the program, and reach the simulator and the device unchanged."""

from __future__ import annotations

import json

from executorch.exir.backend.backend_details import BackendDetails, CompileSpec, PreprocessResult
from torch.export import ExportedProgram

import etx


class AcmeBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        graph = etx.run_delegate_passes(edge_program).graph
        compiled = {
            "inputs": [node.name for node in graph.find_nodes(op="placeholder")],
            "steps": [
                {"result": node.name, "operator": node.target.__name__, "inputs": [arg.name for arg in node.args]}
                for node in graph.nodes
                if node.op == "call_function"
            ],
            "outputs": [node.name for node in graph.output_node().args[0]],
        }
        return PreprocessResult(processed_bytes=json.dumps(compiled).encode())
