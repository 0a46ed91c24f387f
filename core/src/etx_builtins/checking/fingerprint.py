"""Tell whether a model has the weights that a program was made from."""

from __future__ import annotations

import functools
import hashlib
import textwrap
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from etx.graph import control_flow
from etx.job.method import Method

_VALUES_PER_PARAMETER = 4096
_DIGITS = 8


class _Tensor(NamedTuple):
    method: str
    name: str
    value: torch.Tensor
    is_stored: bool


class Changes(NamedTuple):
    """The names of the tensors that have changed.

    ``stored`` tensors are in a checkpoint. ``computed`` tensors are not, so another machine may round them differently.
    """

    stored: list[str]
    computed: list[str]


def weights_checksum(methods: Sequence[Method]) -> str:
    """Return a checksum of a few thousand values of each parameter.

    The parameters' names and order do not affect it.
    """
    found = set()
    for parameter in (parameter for method in methods for parameter in method.model.module.parameters()):
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta
        if is_plain and parameter.is_floating_point():
            values = parameter.detach().reshape(-1)[:: parameter.numel() // _VALUES_PER_PARAMETER + 1]
            found.add(hashlib.sha256(values.double().cpu().contiguous().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]


def tensor_checksums(methods: Sequence[Method]) -> dict[str, str]:
    """Return the manifest's ``model_tensors``: checksums of all parameters, buffers and tensor attributes, by name."""
    tensors = _sorted_tensors(methods)
    checksum = functools.cache(_checksum)  # Methods may share their weights.
    return {"names": _names_checksum(tensors), "values": "".join(checksum(item.value) for item in tensors)}


def changes(methods: Sequence[Method], recorded: Mapping[str, str]) -> Changes:
    """Return the tensors that the methods read and that differ from ``recorded``, the export's ``tensor_checksums``."""
    tensors, known = _sorted_tensors(methods), textwrap.wrap(recorded["values"], _DIGITS)
    # If layers were renamed, a tensor counts as unchanged when it matches any tensor of the export.
    has_same_names = _names_checksum(tensors) == recorded["names"] and len(known) == len(tensors)
    unread, found = {method.name: _unused_weights(method) for method in methods}, Changes([], [])
    for index, item in enumerate(tensors):
        if item.name not in unread[item.method]:
            if _checksum(item.value) not in (known[index : index + 1] if has_same_names else known):
                (found.stored if item.is_stored else found.computed).append(item.name)
    return found


def _unused_weights(method: Method) -> set[str]:
    """Return the names of the weights that the graph does not use.

    An example is a head whose result is dropped. transformers fills it with new random numbers on each load.
    """
    if control_flow.sites_in(method.program):  # The bodies hold their own weights, so the outer graph cannot tell.
        return set()
    used: set[Node] = set()
    for node in reversed(method.program.graph.nodes):
        if node in used or (node.op != "placeholder" and node.is_impure() and "assert" not in str(node.target)):
            used.update(node.all_input_nodes)
    names, specs = {node.name for node in used}, method.program.graph_signature.input_specs
    return {spec.target for spec in specs if spec.target and spec.arg.name not in names}


def _names_checksum(tensors: Sequence[_Tensor]) -> str:
    return hashlib.sha256(repr([(item.method, item.name) for item in tensors]).encode()).hexdigest()[:16]


def _sorted_tensors(methods: Sequence[Method]) -> list[_Tensor]:
    found = (_Tensor(method.name, *item) for method in methods for item in _tensors(method.model.module))
    return sorted(found, key=lambda item: (item.method, item.name))


def _tensors(module: Any) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yield each tensor's name, its value, and whether a checkpoint holds it."""
    if isinstance(module, torch.nn.Module):
        stored = dict(module.named_parameters()) | module.state_dict(keep_vars=True)
        attributes = (
            (f"{path}.{name}".removeprefix("."), value)
            for path, owner in module.named_modules()
            for name, value in vars(owner).items()
        )
        others = {**dict(module.named_buffers()), **dict(attributes)}
    else:
        stored, others = module.state_dict, module.constants
    for name, value in (others | stored).items():
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
            yield name, value, name in stored


def _checksum(tensor: torch.Tensor) -> str:
    """Return the tensor's checksum. A 16-bit checkpoint has the same checksum when it is loaded as float32."""
    tensor = tensor.detach().cpu().resolve_conj()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.float() if tensor.is_floating_point() else tensor
    content = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8)
    return f"{zlib.crc32(content.numpy().data):0{_DIGITS}x}"
