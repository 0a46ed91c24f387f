"""Save the input on which verification failed, so that the user can run it again."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etx.cache import store
from etx.errors import EtxError, VerificationError
from etx.program import artifact

_MOST_KEPT = 20


@contextlib.contextmanager
def saving_inputs(path: Path | None = None) -> Iterator[None]:
    """Without ``path``, the file goes among the latest few in the cache's folder."""
    try:
        yield
    except VerificationError as error:
        if error._calls:
            with contextlib.suppress(EtxError, OSError):  # The failure itself is what matters.
                error.inputs_path = _save(error._calls, path)
                what = "The input is" if len(error._calls) == 1 else "The inputs of the calls, in order, are"
                error.remedy += f" {what} in {error.inputs_path}."
        error._calls = ()
        raise


def _save(calls: Sequence[Mapping[str, Any]], path: Path | None) -> Path:
    content = _npz(calls)
    if path is None:
        folder = store.folder().with_name("failures")
        path = folder / f"{hashlib.sha256(content).hexdigest()[:12]}.npz"
        for old in sorted(folder.glob("*.npz"), key=lambda file: -file.stat().st_mtime)[_MOST_KEPT - 1 :]:
            old.unlink()
    artifact.write_files({path: content})
    return path


def _npz(calls: Sequence[Mapping[str, Any]]) -> bytes:
    """Stacked, as ``--eval`` and ``etx run`` take a sequence. Calls of other shapes than the last cannot be."""
    import torch

    from etx.runtime.saved.files import to_npz

    last = calls[-1]
    alike = [call for call in calls if all(call[name].shape == tensor.shape for name, tensor in last.items())]
    stacked = {name: torch.stack([call[name] for call in alike]) for name in last} if len(alike) > 1 else last
    return to_npz({name: (x.float() if x.dtype == torch.bfloat16 else x).numpy() for name, x in stacked.items()})
