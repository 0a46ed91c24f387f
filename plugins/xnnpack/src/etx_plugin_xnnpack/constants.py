"""Read, add and drop a program's constants."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from etx_plugin_xnnpack import _compat


def _writes(user: Node, node: Node) -> bool:
    schema = _compat.schema(user)
    return bool(schema and schema.is_mutable and user.all_input_nodes[0] is node)


class Constants(dict[Any, torch.Tensor]):
    """The plain tensors that no call can change, by placeholder."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        signature = program.graph_signature
        written = set(signature.buffers_to_mutate.values())
        for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            found: Any = program.state_dict.get(spec.target or "", program.constants.get(spec.target or ""))
            if type(found) in (torch.Tensor, torch.nn.Parameter) and spec.target not in written:
                if not any(_writes(user, node) for user in node.users):
                    self[node] = found.detach()

    def add(self, name: str, tensor: torch.Tensor, like: Node, trainable: bool = False) -> Node:
        """``like`` is any node of the graph that gives a tensor."""
        program = self._program
        # ExecuTorch saves a tensor's whole storage, and infers its layout from the strides, even of axes of size 1.
        is_packed = tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
        if not is_packed or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        with program.graph.inserting_before(next(iter(program.graph.nodes))):
            node = program.graph.placeholder(
                f"{'p' if trainable else 'b'}_{name.removeprefix('p_').removeprefix('b_')}"
            )
        target = node.target = node.name
        while target in program.state_dict or target in program.constants:
            target += "_"
        node.meta["val"] = like.meta["val"].fake_mode.from_tensor(tensor, static_shapes=True)
        program.state_dict[target] = torch.nn.Parameter(tensor) if trainable else tensor
        kind, persistent = (InputKind.PARAMETER, None) if trainable else (InputKind.BUFFER, True)
        program.graph_signature.input_specs.insert(0, InputSpec(kind, TensorArgument(node.name), target, persistent))
        self[node] = tensor
        return node

    def is_own(self, node: Any) -> bool:
        """Whether ``node`` is a float32 constant with one reader, so that a changed copy takes no more room."""
        return node in self and len(node.users) == 1 and self[node].dtype == torch.float32

    def sweep(self) -> None:
        """Remove the calls and the constants that nothing reads."""
        program = self._program
        program.graph.eliminate_dead_code()
        unused = {node.name: node for node in self if not node.users}
        specs = program.graph_signature.input_specs
        for spec in specs:
            if spec.arg.name in unused:
                program.state_dict.pop(spec.target or "", None)
                program.constants.pop(spec.target or "", None)
        specs[:] = [spec for spec in specs if spec.arg.name not in unused]
        for node in unused.values():
            program.graph.erase_node(node)
            del self[node]
