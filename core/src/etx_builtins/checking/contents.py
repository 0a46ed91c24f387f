"""Read a saved program's signatures, operators and backends from its manifest, or else from the file itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etx._compat import executorch_compat
from etx.errors import RunError, UsageError, boundary
from etx.program.signature import Parameter, Signature, TensorSpec, dtype_name
from etx.runtime import host
from etx.runtime.child import Child
from etx.runtime.program import signatures_of


@dataclass(frozen=True)
class SavedProgram:
    """A saved program, and what is known about it.

    Without a manifest, each input has its largest shape. ``resizable`` then lists the inputs that may be smaller, each
    as a method's name and a position.
    """

    buffer: bytes = field(repr=False)
    manifest: Mapping[str, Any] | None
    signatures: Mapping[str, Signature]
    operators: Sequence[str]
    backends: Sequence[str]
    shares_state: bool
    resizable: frozenset[tuple[str, int]] = frozenset()


def read(buffer: bytes, manifest: Mapping[str, Any] | None, child: Child) -> SavedProgram:
    if manifest is None:
        return SavedProgram(buffer, None, **child.call(_read_without_manifest, buffer))
    shares_state = bool(manifest.get("shared_state"))
    return SavedProgram(
        buffer, manifest, signatures_of(manifest), manifest["operators"], manifest["backends"], shares_state
    )


def _read_without_manifest(buffer: bytes) -> dict[str, Any]:
    from executorch.exir import schema

    with boundary("The program could not be read", host.DAMAGED, RunError):
        plans = executorch_compat.read_program(buffer).program.execution_plan
        signatures, resizable = {}, set[tuple[str, int]]()
        for plan in (plan for plan in plans if plan.inputs or any(chain.instructions for chain in plan.chains)):
            inputs, outputs = ([plan.values[index].val for index in side] for side in (plan.inputs, plan.outputs))
            if other := next((item for item in (*inputs, *outputs) if not isinstance(item, schema.Tensor)), None):
                raise UsageError(
                    f"The method {plan.name} takes or gives a value of the type {type(other).__name__}.",
                    "etx checks only methods of tensors. Export the model with etx, which makes such a value constant.",
                    code="bad-program",
                )
            static = schema.TensorShapeDynamism.STATIC
            resizable |= {(plan.name, index) for index, item in enumerate(inputs) if item.shape_dynamism != static}
            taken = tuple(_spec(f"input_{index}", item, True) for index, item in enumerate(inputs))
            signatures[plan.name] = Signature(
                taken,
                tuple(_spec(f"output_{n}", item, item.shape_dynamism == static) for n, item in enumerate(outputs)),
                tuple(Parameter(spec.name, index, {"tensor": index}) for index, spec in enumerate(taken)),
                {"tuple": [{"tensor": index} for index in range(len(outputs))]},
            )
    if not signatures:
        raise RunError("The program has no method.", host.DAMAGED)
    return {
        "signatures": signatures,
        "operators": sorted({f"{op.name}.{op.overload}".rstrip(".") for plan in plans for op in plan.operators}),
        "backends": sorted({delegate.id for plan in plans for delegate in plan.delegates}),
        "shares_state": any(plan.name == "shares_state" for plan in plans),
        "resizable": frozenset(resizable),
    }


def _spec(name: str, tensor: Any, is_known: bool) -> TensorSpec:
    shape = tuple(size if is_known else None for size in tensor.sizes)
    return TensorSpec(name, dtype_name(executorch_compat.scalar_type(tensor.scalar_type)), shape)
