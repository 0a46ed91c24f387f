"""Run a saved program on a file of inputs, in a child process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from etx.errors import UsageError
from etx.program.signature import Signature
from etx.runtime import host
from etx.runtime.child import Child
from etx.runtime.program import choose_method, signatures_of
from etx.runtime.runners import runner_for
from etx.spec.records import Runner
from etx_builtins.checking import calls


def run_on_file(
    program: bytes,
    manifest: Mapping[str, Any] | None,
    method: str | None,
    path: Path,
    warn: Callable[[str], None],
    runner: Runner | None,
) -> dict[str, np.ndarray]:
    """Return the outputs by name. They are stacked if the inputs were stacked, and concatenated otherwise."""
    with Child() as child:
        name, signature = choose_saved_method(child, program, manifest, method)
        plan = calls.plan(path, signature, manifest is not None, warn)
        run = child.load(runner or runner_for(manifest), program, name)
        results = [signature.run(run, signature.check(sample)) for sample in plan.samples()]

    outputs = {}
    for spec, column in zip(signature.outputs, zip(*results, strict=True), strict=True):
        parts = [torch.as_tensor(part) for part in column]
        if "stacked" in plan.arrangements or (len(parts) > 1 and not parts[0].dim()):
            parts = [part[None] for part in parts]
        if len({part.shape[1:] for part in parts}) > 1:
            raise UsageError(
                f"The output {spec.name} has a different shape for each sample.", "Run one at a time.", code="bad-input"
            )
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        outputs[spec.name] = (whole.float() if whole.dtype == torch.bfloat16 else whole).numpy()
    return outputs


def choose_saved_method(
    child: Child, program: bytes, manifest: Mapping[str, Any] | None, name: str | None
) -> tuple[str, Signature]:
    """Return the name and the signature of the method to run."""
    if manifest:
        signatures = signatures_of(manifest)
    else:
        signatures = {key: declared.signature() for key, declared in child.call(host.read_methods, program).items()}
    name = choose_method(signatures, name)
    return name, signatures[name]
