"""Run or time a saved program on a file of inputs, in a child process."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from etx import limits
from etx.data import arrays, layout
from etx.errors import UsageError
from etx.program.signature import Signature, made_up
from etx.runtime import host, profile
from etx.runtime.child import Child
from etx.runtime.program import choose_method, runner_for, signatures_of


def run_on_file(
    program: bytes, manifest: Mapping[str, Any] | None, method: str | None, path: Path, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    """The outputs by name: stacked if the inputs were stacked, and joined if they were joined."""
    with Child() as child:
        name, signature = _method(child, program, manifest, method)
        plan = _plan(path, signature, manifest is not None, warn)
        run = child.load(runner_for(manifest), program, name)
        results = [signature.run(run, signature.check(sample)) for sample in plan.samples()]

    outputs = {}
    for spec, column in zip(signature.outputs, zip(*results, strict=True), strict=True):
        parts = [torch.as_tensor(part) for part in column]
        if "stacked" in plan.hows or (len(parts) > 1 and not parts[0].dim()):
            parts = [part[None] for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            raise UsageError(
                f"The output {spec.name} has a different shape for each sample.", "Run one at a time.", code="bad-input"
            )
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        outputs[spec.name] = (whole.float() if whole.dtype == torch.bfloat16 else whole).numpy()
    return outputs


def time_on_host(
    program: bytes,
    manifest: Mapping[str, Any] | None,
    method: str | None,
    path: Path | None,
    warn: Callable[[str], None],
    threads: int,
    seconds: float,
    program_path: Path,
) -> dict[str, Any]:
    """Without a file, the inputs are one step's if the program generates. Else they are made up, at their largest."""
    generation: dict[str, Any] = {}
    if manifest and manifest.get("logits_method") and not path and method in (None, manifest["logits_method"]):
        method = manifest["logits_method"]
        with Child() as child:  # Its own, so that the other measures the load time and the memory.
            generation = child.call(profile.of_generation, program_path.absolute(), threads, seconds)
    with Child() as child:
        name, signature = _method(child, program, manifest, method)
        if "inputs" in generation:
            sample = generation.pop("inputs")
        elif path:
            sample = next(iter(_plan(path, signature, manifest is not None, warn).samples()), None)
            if sample is None:
                raise UsageError(f"{path} holds no sample.", "Give at least one.", code="bad-input")
        else:
            limits.check_inputs((f"Input {spec.name} at its largest", spec.largest) for spec in signature.inputs)
            sample = [made_up(spec, seed) for seed, spec in enumerate(signature.inputs)]
        pairs = list(zip(signature.inputs, signature.check(sample), strict=True))
        inputs = [s.encoding.encode(t) if s.encoding and t.is_floating_point() else t for s, t in pairs]
        figures = child.call(profile.measure, program, manifest or {}, name, inputs, threads, seconds)
    return (
        {"method": name, "inputs": {spec.name: list(t.shape) for spec, t in pairs}, "threads": threads}
        | figures
        | generation
    )


def _method(
    child: Child, program: bytes, manifest: Mapping[str, Any] | None, name: str | None
) -> tuple[str, Signature]:
    if manifest:
        signatures = signatures_of(manifest)
    else:
        signatures = {key: declared.signature() for key, declared in child.call(host.read_methods, program).items()}
    name = choose_method(signatures, name)
    return name, signatures[name]


def _plan(path: Path, signature: Signature, has_names: bool, warn: Callable[[str], None]) -> Any:
    if path.suffix.lower() not in arrays.SUFFIXES:
        raise UsageError(
            f"{path} is not a file of arrays.", f"Give one of: {', '.join(arrays.SUFFIXES)}.", code="bad-input"
        )
    groups = arrays.open_arrays(path)
    if len(groups) != 1:
        raise UsageError(
            f"{path} holds a list of {len(groups)} samples.",
            "Stack them into one array for each input.",
            code="bad-input",
        )
    named = groups[0]
    if not has_names and not any(spec.name in named for spec in signature.inputs):
        named = dict(enumerate(named.values()))  # The file's order decides.
    return layout.plan(path, named, signature.inputs, warn)


def to_npz(outputs: Mapping[str, np.ndarray]) -> bytes:
    """As ``numpy.savez``, which cannot take an array that is named ``file``."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return content.getvalue()
