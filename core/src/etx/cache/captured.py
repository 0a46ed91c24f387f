"""The key of a model that code has built: what was captured, and the samples as the model gets them.

Whatever a factory imports, reads or downloads can reach the program only through these.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from etx.graph.nodes import calls
from etx.job.method import Method
from etx.job.request import Request
from etx.job.selection import Selection
from etx.spec.context import Context


def key_of(request: Request, context: Context, methods: Sequence[Method]) -> str | None:
    """None if reading the samples would use them up, or need not give the same ones again."""
    sources = [source for method in methods for source in (method.model.calibration, method.model.evaluation)]
    if not all(isinstance(source, str | os.PathLike | list | tuple | None) for source in sources):
        return None
    digest = hashlib.sha256(repr((context.warnings, context.notes)).encode())
    aside = Context(recipe=context.recipe, options=context.options)
    for method in methods:
        for part in _parts(method, Selection(request, aside), request.verify):
            for chunk in _chunks(part):
                digest.update(chunk)
    digest.update(repr((aside.warnings, aside.notes)).encode())
    return digest.hexdigest()


def _parts(method: Method, selection: Selection, verifies: bool) -> Iterator[Any]:
    program, model = method.program, method.model
    yield method.name, method.signature.to_json(), method.suspect_sizes, dict(model.source), dict(model.padding)
    yield str(program.graph_signature), program.graph_module.print_readable(print_output=False)
    yield [(node.meta.get("nn_module_stack"), node.meta.get("custom")) for node in calls(program.graph_module)]
    for name, tensor in (*program.state_dict.items(), *program.constants.items()):
        yield from (name, tensor)
    yield from method.example
    for role in ("calibration", "evaluation"):
        yield role, getattr(model, role) is None
        if getattr(model, role) is not None:
            for sample in selection.stream(role, method):
                yield from sample.tensors
    yield model.builtin_samples is None
    if model.builtin_samples is not None and model.calibration is None:
        yield from (tensor for sample in selection.builtin(method) for tensor in sample.tensors)
    if verifies:  # The verdict also rests on what the capture may have missed, such as Python state.
        reference = method.reference()
        yield from (*reference(method.example), *reference(method.example))


def _chunks(part: Any) -> Iterator[Any]:
    if not isinstance(part, torch.Tensor):
        yield f"{part!r}\n".encode()
    elif hasattr(part, "__tensor_flatten__"):  # A weight that torchao has wrapped with its scales.
        names, settings = part.__tensor_flatten__()
        for item in (type(part), settings, *(getattr(part, name) for name in names)):
            yield from _chunks(item)
    else:
        yield from _chunks((part.dtype, part.shape))
        yield part.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
