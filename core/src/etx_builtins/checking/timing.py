"""Choose the inputs on which a saved program is measured, and measure it in a child process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etx import limits
from etx.errors import RunError, UnavailableError, UsageError
from etx.program.signature import made_up
from etx.runtime import host, runners
from etx.runtime.child import Child
from etx.spec.records import Runner
from etx_builtins.checking import calls, profile
from etx_builtins.checking.made_up import calls as made_up_calls
from etx_builtins.checking.running import choose_saved_method


def time_program(
    program: bytes,
    manifest: Mapping[str, Any] | None,
    method: str | None,
    path: Path | None,
    warn: Callable[[str], None],
    threads: int,
    seconds: float,
    program_path: Path,
    runner: Runner | None,
) -> dict[str, Any]:
    """Measure one method, and return the figures that ``etx bench`` prints.

    The inputs come from the file at ``path``. Without a file, a generating program is timed on one step, and any other
    program on made-up inputs of the largest size.
    """
    runner = None if runner and runner.name == host.NAME else runner
    if runner and not runner.measure:
        raise UnavailableError(f"The runner {runner.name} measures nothing.", "Choose another.", code="no-runner")
    generation: dict[str, Any] = {}
    generates = bool(
        manifest and not path and manifest.get("logits_method") and method in (None, manifest["logits_method"])
    )
    if manifest and generates:
        method = manifest["logits_method"]
        if not runner:
            with Child() as child:  # A separate child, so that the next one measures load time and memory afresh.
                generation = child.call(profile.measure_generation, program_path.absolute(), threads, seconds)
    with Child() as child:
        name, signature = choose_saved_method(child, program, manifest, method)
        if "inputs" in generation:
            sample = generation.pop("inputs")
        elif generates and runner:
            sample = made_up_calls({name: signature}, manifest)[-1].inputs
        elif path:
            sample = next(iter(calls.plan(path, signature, manifest is not None, warn).samples()), None)
            if sample is None:
                raise UsageError(f"{path} holds no sample.", "Give at least one.", code="bad-input")
        else:
            limits.check_inputs((f"Input {spec.name} at its largest", spec.largest) for spec in signature.inputs)
            sample = [made_up(spec, seed) for seed, spec in enumerate(signature.inputs)]
        inputs = signature.encode(signature.check(sample))
        if runner and runner.measure:
            figures = dict(child.call(runner.measure, program, name, inputs, threads, seconds))
            if note := " ".join(filter(None, [figures.get("note"), runners.note_of(runner, program)])):
                figures["note"] = note
        else:
            with _explaining_simulators(manifest):
                figures = child.call(profile.measure, program, manifest or {}, name, inputs, threads, seconds)
    shapes = {spec.name: list(tensor.shape) for spec, tensor in zip(signature.inputs, inputs, strict=True)}
    where = runner.name if runner else host.NAME
    return {"method": name, "inputs": shapes, "threads": threads, "runner": where} | figures | generation


@contextlib.contextmanager
def _explaining_simulators(manifest: Mapping[str, Any] | None) -> Iterator[None]:
    """The runtime may have a backend that starts only on its plugin's simulator. The file is then not to blame."""
    try:
        yield
    except RunError as error:
        if (own := runners.runner_for(manifest)).is_host:
            raise
        raise UnavailableError(
            f"This machine runs the program only on {own.name}, whose times say nothing of a device's.",
            "Time it on the device.",
            code="no-runner",
        ) from error
