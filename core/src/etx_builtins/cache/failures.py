"""Save the input on which verification failed, so that the user can run it again, and nobody else can read it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etx.errors import EtxError, VerificationError
from etx.program.saving import sets, turns
from etx.program.saving.kinds import FileKind
from etx_builtins.cache import store

_MOST_KEPT = 20
_INPUTS = FileKind(
    description="the inputs of a failed export",
    recognizes=zipfile.is_zipfile,
    default_name="failed.npz",
    is_private=True,
)


@contextlib.contextmanager
def saving_inputs(path: Path | None = None) -> Iterator[None]:
    """Save the inputs of a failed verification that passes through this context, and name the file in the error.

    Without ``path``, or if it cannot be written, the file goes into the cache's folder, which keeps the latest few.
    """
    try:
        yield
    except VerificationError as error:
        if error._calls:
            with contextlib.suppress(EtxError, OSError):  # A failure to save must not hide the failed verification.
                error.inputs_path = _save(error._calls, path)
                what = "The input is" if len(error._calls) == 1 else "The inputs of the calls, in order, are"
                error.remedy += f" {what} in {error.inputs_path}."
        error._calls = ()
        raise


def clear() -> int:
    """Remove the saved inputs, and return how many there were. A file that the user has moved or changed stays."""
    turns.tidy(_folder())
    notes = list(_folder().glob("*.json"))
    paths = [*_folder().glob("*.npz"), *filter(None, map(_recorded_file, notes))]
    for path in (*paths, *notes):
        path.unlink(missing_ok=True)
    return len(paths)


def _folder() -> Path:
    return store.folder().with_name("failures")


def _save(calls: Sequence[Mapping[str, Any]], path: Path | None) -> Path:
    content = _stack_to_npz(calls)
    checksum = hashlib.sha256(content).hexdigest()
    with contextlib.suppress(EtxError):
        if path is not None:
            _INPUTS.save(path, content)
            with contextlib.suppress(EtxError, OSError):  # The cache's folder may be read-only.
                _write_note(path, checksum)
            return path
    for old in sorted(_folder().glob("*.npz"), key=lambda file: -file.stat().st_mtime)[_MOST_KEPT - 1 :]:
        old.unlink()
    return _INPUTS.save(_folder() / f"{checksum[:12]}.npz", content)


def _write_note(path: Path, checksum: str) -> None:
    """Record the path and checksum of a file outside the cache's folder, so that ``clear`` can remove it."""
    for old in _folder().glob("*.json"):
        if not _recorded_file(old):
            old.unlink(missing_ok=True)
    place = path.resolve()
    note = _folder() / f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:12]}.json"
    sets.save(note, lambda: {note.name: json.dumps({"path": str(place), "sha256": checksum})}, is_private=True)


def _recorded_file(note: Path) -> Path | None:
    """Return the file that ``note`` records, or None if it is gone or has changed."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        fields = json.loads(note.read_bytes())
        path = Path(fields["path"])
        if path.name.endswith(".failed.npz") and hashlib.sha256(path.read_bytes()).hexdigest() == fields["sha256"]:
            return path
    return None


def _stack_to_npz(calls: Sequence[Mapping[str, Any]]) -> bytes:
    """Return the calls' inputs as a ``.npz`` file, stacked as ``--eval`` and ``etx run`` take a sequence.

    Calls whose shapes differ from those of the last call cannot be stacked, and are left out.
    """
    import torch

    from etx_builtins.arrays.files import to_npz

    last = calls[-1]
    alike = [call for call in calls if all(call[name].shape == tensor.shape for name, tensor in last.items())]
    stacked = {name: torch.stack([call[name] for call in alike]) for name in last} if len(alike) > 1 else last
    return to_npz({name: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for name, x in stacked.items()})
