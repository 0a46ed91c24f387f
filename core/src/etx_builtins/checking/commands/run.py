"""``etx run``."""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from etx.cli import output, progress
from etx.errors import UsageError
from etx.job.flags import runner_flags
from etx.program import manifest as manifests
from etx.program.saving.kinds import FileKind
from etx.registry import catalog, versions
from etx.runtime import runners

_PATH = click.Path(path_type=Path)
# This comment in the archive tells a file of outputs from a file of samples.
_MARK = b"Outputs of etx run"


@click.command()
@click.argument("path", metavar="OUT.pte", type=_PATH)
@click.option("--inputs", required=True, type=_PATH, metavar="IN.npz", help="Arrays by input name: one call or many.")
@click.option(
    "-o", "--output", "place", required=True, type=click.Path(), metavar="OUT.npz", help="Where to write the outputs."
)
@click.option("--method", metavar="NAME", help="The method to run, if the program has several.")
@runner_flags
@click.option("--debug", is_flag=True, help="Show tracebacks.")
@output.json_flag
def run(
    path: Path,
    inputs: Path,
    place: str,
    method: str | None,
    runner: str | None,
    runner_options: Mapping[str, Any],
    debug: bool,
    as_json: bool,
) -> None:
    """Run a program on this machine or a runner, and save its outputs by name."""
    program, manifest = manifests.read_artifact(path)
    if not inputs.is_file():
        raise UsageError(f"The file {inputs} does not exist.", "Check the path.", code="missing-file")
    kind = FileKind(
        description="the outputs of a run",
        recognizes=lambda found: _has_outputs(found, manifest),
        default_name=f"{path.stem}.outputs.npz",
    )
    destination = kind.destination(place, (path, inputs, manifests.path_for(path)))
    catalog.require("ExecuTorch", versions.checks())
    warnings = [] if manifest else [manifests.missing(path)]
    try:
        with progress.working(debug) as report:
            chosen = runners.named(runner, runner_options, report)
            report("Running")
            from etx_builtins.arrays.files import to_npz
            from etx_builtins.checking.running import run_on_file

            arrays = run_on_file(program, manifest, method, inputs, warnings.append, chosen)
            kind.save(destination, _mark_as_outputs(to_npz(arrays)))
    finally:
        for message in dict.fromkeys(warnings):
            output.warn(message)
    if as_json:
        output.print_json(
            [{"name": name, "dtype": str(array.dtype), "shape": array.shape} for name, array in arrays.items()]
        )
    else:
        click.echo(
            f"{destination}: "
            + ", ".join(f"{name} {array.dtype} {list(array.shape)}" for name, array in arrays.items())
        )


def _mark_as_outputs(npz: bytes) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(npz), "a") as archive:
        archive.comment = _MARK
    return content.getvalue()


def _has_outputs(path: Path, manifest: Mapping[str, Any] | None) -> bool:
    """Tell whether the file holds outputs: a run wrote it, or its arrays have the names of a method's outputs."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        methods = (manifest or {}).get("methods", {}).values()
        taken, given = ([{f"{item['name']}.npy" for item in m[key]} for m in methods] for key in ("inputs", "outputs"))
        return archive.comment == _MARK or (names in given and not any(inputs & names for inputs in taken))
    return False
