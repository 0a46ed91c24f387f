"""Choose how a saved program runs on the host: on the TOSA reference model, on the emulation layer, or in Python."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import etx
from etx_plugin_arm.compilers.compilation import compilations
from etx_plugin_arm.emulation import layer
from etx_plugin_arm.emulation import runner as emulation
from etx_plugin_arm.targets import BACKENDS, Target

_ON_TOSA = "What was verified is the TOSA that was fed to {}, on the TOSA reference model. {}"
_NOTES = {"ethos-u": _ON_TOSA.format("Vela", "The Ethos-U command stream was not run.")}
_ONLY_ON_A_DEVICE = (
    "The program cannot run on this machine: it holds code that was compiled for a device, and no TOSA.",
    "Run it on the device, or export with an arm/tosa recipe to get the same numbers here.",
)
_PYTHON_FORMS = "The Cortex-M operators ran in their Python forms. CMSIS-NN's own kernels were not run."


def create(target: Target, options: etx.Options, context: etx.Context | None) -> etx.Runner:
    if target.kind == "vgf":
        return _for_vgf(target, context)
    if target.kind == "cortex-m":
        runner = etx.simulator("cortex-m-python-operators", {})
    else:
        runner = _on_tosa(target, context, _NOTES.get(target.kind, ""))
    if not target.core_with(options):
        return runner
    load = functools.partial(_with_cortex_m_operators, runner.load)
    return dataclasses.replace(runner, load=load, note=f"{runner.note} {_PYTHON_FORMS}".strip())


def _with_cortex_m_operators(load: Callable[[bytes, str], Any], program: bytes, method: str) -> Any:
    from etx_plugin_arm import _compat

    _compat.load_cortex_m_operators()
    loaded = load(program, method)

    def run(inputs: list[Any]) -> Any:
        with _compat.dilating_integers():
            return loaded(inputs)

    return run


def _for_vgf(target: Target, context: etx.Context | None) -> etx.Runner:
    if (check := layer.check()).ok:
        return emulation.create(_on_tosa(target, context) if context else None)
    reason = f"it needs {check.name}, and {check.detail}."
    note = _ON_TOSA.format("the VGF converter", f"The VGF was not run: {reason} {check.remedy}")
    return _on_tosa(target, context, note, (f"The program cannot run on this machine: {reason}", check.remedy))


def _on_tosa(
    target: Target, context: etx.Context | None, note: str = "", refusal: tuple[str, str] = _ONLY_ON_A_DEVICE
) -> etx.Runner:
    """Return the TOSA reference model's runner. ``refusal`` is the cause and the remedy if the TOSA is not known."""
    sources = {record.sha256: record.tosa for record in compilations(context)} if context else {}
    load = functools.partial(_load, sources=None if target.kind == "tosa" else sources, refusal=refusal)
    return etx.simulator("tosa-reference-model", {BACKENDS[target.kind]: load}, note)


def _load(
    payload: bytes, sources: Mapping[str, bytes] | None, refusal: tuple[str, str]
) -> Callable[[list[Any]], Sequence[Any]]:
    """``sources`` has the TOSA of compiled partitions, by the checksum of what it was compiled to."""
    tosa = payload if sources is None else sources.get(hashlib.sha256(payload).hexdigest())
    if tosa is None:
        raise etx.UnavailableError(*refusal, code="no-runner")
    from etx_plugin_arm import reference

    if reference.has_custom_operator(tosa):
        cause = f"The TOSA reference model cannot run a custom operator, such as a shader. {refusal[0]}"
        raise etx.UnavailableError(cause, refusal[1], code="no-runner")
    inputs, outputs = reference.arity(tosa)

    def run(arguments: list[Any]) -> list[bytes]:
        if len(arguments) != inputs + outputs:
            raise etx.RunError(
                f"A partition has {inputs + outputs} inputs and outputs, and is called with {len(arguments)}.",
                "Remove the input that the model uses only for its shape.",
            )
        return [output.tobytes() for output in reference.run(tosa, [tensor.numpy() for tensor in arguments[:inputs]])]

    return run
