"""Compile each partition to a context binary, which ExecuTorch's ``QnnBackend`` loads on the phone."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence

from executorch.exir.backend.backend_details import BackendDetails, CompileSpec, PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

import etx
from etx.graph import Constants, module_name, op_name
from etx_plugin_qualcomm import _compat, operators
from etx_plugin_qualcomm.lowering.translate import translate
from etx_plugin_qualcomm.native import compiler
from etx_plugin_qualcomm.options import SOCS


class EtxQnnBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        return PreprocessResult(_compile("forward", edge_program))

    @classmethod
    def preprocess_multimethod(
        cls, edge_programs: Mapping[str, list[ExportedProgram]], compile_specs: Mapping[str, list[list[CompileSpec]]]
    ) -> dict[str, list[PreprocessResult]]:
        """Compile each partition under the name of its method, by which the runtime looks for it."""
        compiled = {name: [_compile(name, item) for item in items] for name, items in edge_programs.items()}
        # Each partition needs a signature of its own, also beside an equal partition of another model.
        digest = hashlib.sha256()
        for partition in (partition for partitions in compiled.values() for partition in partitions):
            digest.update(_compat.without_signature(partition))

        def signed(partition: bytes) -> PreprocessResult:
            digest.update(b"next")
            return PreprocessResult(_compat.with_signature(partition, digest.digest()))

        return {name: list(map(signed, partitions)) for name, partitions in compiled.items()}


def _compile(method: str, partition: ExportedProgram) -> bytes:
    partition = etx.run_delegate_passes(partition)
    graph, constants, target = partition.graph, Constants(partition), compiler.target()
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in constants]
    nodes = list(filter(operators.kind, graph.nodes))
    translated, origins = translate(inputs, nodes, graph.output_node().args[0], constants, SOCS[target.soc])  # type: ignore[arg-type]
    if isinstance(result := compiler.compile_graph(method, translated), bytes):
        return result
    raise _failure(result, origins, target)


def _failure(log: Sequence[str], origins: Mapping[str, Node], target: compiler.Target) -> etx.ExportError:
    """Return the error for a partition that did not compile, with the operators that the compiler's log names."""
    named = [origins[word] for word in re.findall(r"\w+", " ".join(log)) if word in origins]
    places = list(dict.fromkeys(f"{op_name(node)} in {module_name(node)}" for node in named))[:3]
    where = f", at {', '.join(places)}" if places else ""
    said = " ".join(log[:3])[:400]
    return etx.ExportError(
        f"Qualcomm's compiler could not compile a partition for the {target.soc}{where}. It says: {said}",
        "Keep that module on the CPU with --keep-on-cpu, or try another recipe.",
        code="qualcomm/compiler-failed",
    )
