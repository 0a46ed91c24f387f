"""Read, add and drop a program's constants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from etx._compat import torch_compat
from etx.graph import builder, writes

_NOT_A_WEIGHT = "etx_not_a_weight"


def is_weight(placeholder: Node) -> bool:
    return not builder.is_marked(placeholder, _NOT_A_WEIGHT)


class Constants(Mapping[Any, torch.Tensor]):
    """A mapping from placeholder nodes to the values of the parameters, buffers and constants that no call changes.

    Other graphs share these tensors, so never write to one. Use ``add`` to store a changed copy.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._values: dict[Node, torch.Tensor] = {}
        signature = program.graph_signature
        state = {*signature.buffers_to_mutate.values(), *writes.written_placeholders(program.graph)}
        for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            found: Any = program.state_dict.get(spec.target or "", program.constants.get(spec.target or ""))
            if type(found) in (torch.Tensor, torch.nn.Parameter) and not state & {spec.target, node}:
                self._values[node] = found.detach()

    def __getitem__(self, node: Any) -> torch.Tensor:
        return self._values[node]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def add(self, name: str, tensor: torch.Tensor, *, trainable: bool = False, is_weight: bool = True) -> Node:
        """Store ``tensor`` in the program, and return its new placeholder, whose name is derived from ``name``.

        If ``is_weight`` is false, the tensor does not count towards the manifest's share of quantized weights.
        """
        program = self._program
        tensor = tensor.resolve_conj().resolve_neg()  # The conjugate and negative bits would not be saved.
        # ExecuTorch saves a tensor's whole storage, and infers its layout from the strides, even of axes of size 1.
        is_packed = tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
        if not is_packed or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        value = torch_compat.fake_tensor(program.graph, tensor)
        name = f"{'p' if trainable else 'b'}_{name.removeprefix('p_').removeprefix('b_')}"
        # Export renames placeholders behind the graph's back, so it may not know that a name is taken.
        taken = {other.name for other in program.graph.find_nodes(op="placeholder")}
        with program.graph.inserting_before(next(iter(program.graph.nodes))):
            while (node := program.graph.placeholder(name)).name in taken:
                program.graph.erase_node(node)
        target = node.target = node.name
        while target in program.state_dict or target in program.constants:
            target += "_"
        node.meta["val"] = value
        if not is_weight:
            builder.mark(node, _NOT_A_WEIGHT)
        program.state_dict[target] = torch.nn.Parameter(tensor) if trainable else tensor
        kind, persistent = (InputKind.PARAMETER, None) if trainable else (InputKind.BUFFER, True)
        program.graph_signature.input_specs.insert(0, InputSpec(kind, TensorArgument(node.name), target, persistent))
        self._values[node] = tensor
        return node

    def sweep(self) -> None:
        """Remove the calls and the constants that nothing reads."""
        program = self._program
        program.graph.eliminate_dead_code()
        unused = {node.name: node for node in self if not node.users}
        specs = program.graph_signature.input_specs
        # Two placeholders may refer to the same stored tensor.
        needed = {spec.target for spec in specs if spec.arg.name not in unused}
        for target in {spec.target for spec in specs} - needed:
            program.state_dict.pop(target or "", None)
            program.constants.pop(target or "", None)
        specs[:] = [spec for spec in specs if spec.arg.name not in unused]
        for node in unused.values():
            program.graph.erase_node(node)
            del self._values[node]
