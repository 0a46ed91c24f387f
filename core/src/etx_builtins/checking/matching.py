"""Pair the methods of a saved program with those of a model, or explain why they cannot be the same."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from etx.errors import EtxError, VerificationError
from etx.job.group import MethodGroup
from etx.job.method import Method, MethodSource
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.job.request import InputShape
from etx.program import side_files
from etx.program.signature import Axis, Signature, TensorSpec
from etx.spec.context import Context
from etx.steps.capture import inputs
from etx.steps.capture.capture import capture_sources
from etx_builtins.checking.contents import SavedProgram


def match_methods(sources: Sequence[MethodSource], saved: SavedProgram, plan: Plan, recorder: Recorder) -> list[Method]:
    """Capture the model's methods, and return them with the program's sizes and its input and output encodings."""
    names, context = [source.name for source in sources], plan.context
    if set(names) - set(saved.signatures) or (saved.manifest and set(saved.signatures) - set(names)):
        raise _mismatch(f"The program has the methods {', '.join(saved.signatures)}, and the model {', '.join(names)}.")
    if others := [name for name in saved.signatures if name not in names]:
        context.warn(f"The model has no method {', '.join(others)}, which was not checked.", code="unverified")
    resized_sources = [_resize_to_program(source, saved) for source in sources]
    try:
        methods = capture_sources(resized_sources, plan, recorder)
    except EtxError as error:
        if error.code != "bad-example" or all(new is old for new, old in zip(resized_sources, sources, strict=True)):
            raise
        raise _mismatch(f"The model does not take the program's inputs. {error.cause}") from error
    _check_constants(methods[0].group, saved.manifest or {}, context)
    signatures = {method.name: _signature(method, saved) for method in methods}
    group = replace(methods[0].group, signatures=signatures)
    if bool(group.shared) != saved.shares_state:
        raise _mismatch(f"The methods share state only in the {'model' if group.shared else 'program'}.")
    return [replace(method, signature=signatures[method.name], group=group, is_saved=True) for method in methods]


def _check_constants(group: MethodGroup, manifest: Mapping[str, Any], context: Context) -> None:
    """Compare the constant methods and side files that both have. A later release of a plugin may provide more."""
    stored = manifest.get("constant_methods") or {}
    for name, value in json.loads(json.dumps(group.constant_methods)).items():
        if stored.get(name, value) != value:
            raise _mismatch(f"{name} gives {stored[name]} in the program, and {value} in the model.")
    files = manifest.get("files") or {}
    if others := [name for name, now in side_files.checksums(group.model.files).items() if files.get(name, now) != now]:
        context.note(f"The program's side files are whole, and the model now gives another {', '.join(others)}.")


def _resize_to_program(source: MethodSource, saved: SavedProgram) -> MethodSource:
    """Return the source with the program's input shapes, as if the export's ``--input`` were given again."""
    module, specs = source.model.module, saved.signatures[source.name].inputs
    if source.input_shapes or isinstance(module, ExportedProgram):
        return source
    if source.model.example_inputs is None:
        by_name = bool(saved.manifest) and any(
            item.position is None for item in saved.signatures[source.name].parameters
        )
        shapes = [InputShape(spec.name if by_name else None, tuple(spec.largest), spec.dtype) for spec in specs]
        return replace(source, input_shapes=shapes)
    own = list(inputs.check_example(module, source.model.example_inputs).tensors.values())
    if len(own) != len(specs):
        raise _mismatch(f"{source.name} takes {len(specs)} inputs in the program, and {len(own)} in the model.")
    if all(_takes(saved, source.name, index, tensor.shape) for index, tensor in enumerate(own)):
        return source
    shapes = [InputShape(None, _nearest_shape(spec, tensor), None) for spec, tensor in zip(specs, own, strict=True)]
    return replace(source, input_shapes=shapes)


def _nearest_shape(spec: TensorSpec, tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the tensor's shape, with each size that the program does not take replaced by the largest that it does."""
    if tensor.dim() != len(spec.shape):
        return tuple(spec.largest)
    pairs = zip(spec.shape, spec.largest, tensor.shape, strict=True)
    return tuple(size if isinstance(axis, Axis) and size in axis.sizes else most for axis, most, size in pairs)


def _takes(saved: SavedProgram, method: str, index: int, shape: Sequence[int]) -> bool:
    spec = saved.signatures[method].inputs[index]
    if (method, index) in saved.resizable and len(shape) == len(spec.shape):
        return all(size <= most for size, most in zip(shape, spec.largest, strict=True))
    return spec.fits(shape)


def _signature(method: Method, saved: SavedProgram) -> Signature:
    """Return the program's signature with the model's names and nesting, which are needed to read samples."""
    model, program = method.signature, saved.signatures[method.name]
    for side in ("inputs", "outputs"):
        ours, theirs = getattr(model, side), getattr(program, side)
        if len(ours) != len(theirs):
            raise _mismatch(f"{method.name} has {len(theirs)} {side} in the program, and {len(ours)} in the model.")
        names = [[spec.name for spec in specs] for specs in (theirs, ours)]
        if saved.manifest and names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
            raise _mismatch(
                f"The {side} are {', '.join(names[0])} in the program, and {', '.join(names[1])} in the model."
            )
    for index, (own, other) in enumerate(zip(model.inputs, program.inputs, strict=True)):
        shape = method.example[index].shape if saved.manifest else own.largest
        if own.dtype != other.dtype or not _takes(saved, method.name, index, shape):
            raise _mismatch(f"The input {own.name} is {other} in the program, and {own} in the model.")
    if not saved.manifest:
        return model
    inputs, outputs = (
        tuple(replace(other, name=own.name) for own, other in zip(ours, theirs, strict=True))
        for ours, theirs in ((model.inputs, program.inputs), (model.outputs, program.outputs))
    )
    return replace(model, inputs=inputs, outputs=outputs)


def _mismatch(cause: str) -> VerificationError:
    return VerificationError(
        f"Verification failed: the program is not this model's. {cause}",
        "Give the MODEL that it was exported from, with the same -M options.",
        code="wrong-program",
    )
