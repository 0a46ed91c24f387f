"""Choose the nodes that the backend takes. The rest run on ExecuTorch's portable kernels."""

from __future__ import annotations

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from etx_plugin_acme.backend import AcmeBackend
from etx_plugin_acme.simulator import KERNELS


class AcmePartitioner(Partitioner):
    def __init__(self, max_elements: int) -> None:
        super().__init__()
        self.max_elements = max_elements

    def refusal(self, node: Node) -> str | None:
        """Why not, as users will read it in the manifest. Refuse every argument that the backend would ignore."""
        if node.target.__name__ not in KERNELS:
            return "Acme has no such operator"
        if node.kwargs or not all(isinstance(arg, Node) for arg in node.args):
            return "Acme takes only tensors as arguments"
        values = [other.meta["val"] for other in (node, *node.args)]
        if any(value.dtype != torch.float32 for value in values):
            return "Acme takes only float32"
        if any(value.numel() > self.max_elements for value in values):
            return f"a tensor has more than {self.max_elements} elements"
        return None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        reporter = WhyNoPartitionReporter()

        def takes(_submodules: object, node: Node) -> bool:
            if node.op == "call_function" and (reason := self.refusal(node)):
                reporter.report_reject(node, reason)
                return False
            return node.op == "call_function"

        groups = CapabilityBasedPartitioner(
            exported_program.graph_module, create_op_support(takes), allows_single_node_partition=True
        ).propose_partitions()
        # Weights are left untagged, so they arrive as inputs. To compile them in, call ExecuTorch's tag_constant_data.
        tags = {}
        for group in groups:
            tags[f"partition_{group.id}"] = DelegationSpec(AcmeBackend.__name__, [])
            for node in group.nodes:
                node.meta["delegation_tag"] = f"partition_{group.id}"
        return PartitionResult(exported_program, tags)
