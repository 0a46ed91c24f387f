"""Samples in files of arrays: ``.npz``, ``.npy``, ``.safetensors`` and ``.pt``, or a folder of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from etx.data.samples import Sample
    from etx.program.signature import Signature
    from etx.spec.metrics import Kind

ETX_API = 1


@etx.hookimpl
def load_samples(
    path: Path, model: etx.Model, context: etx.Context, scored_as: Kind | None, signature: Signature
) -> Iterator[Sample]:
    from etx_builtins.arrays import reader

    return reader.read(path, signature, model, context, scored_as)
