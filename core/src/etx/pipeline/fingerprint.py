"""Tell whether a model has the weights that a program was made from."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import torch

from etx.job.method import Method

_VALUES = 4096


def of_weights(methods: Sequence[Method]) -> str:
    """A checksum of a few thousand values of each parameter, whatever their names and order."""
    found = set()
    for parameter in (parameter for method in methods for parameter in method.model.module.parameters()):
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta
        if is_plain and parameter.is_floating_point():
            values = parameter.detach().reshape(-1)[:: parameter.numel() // _VALUES + 1]
            found.add(hashlib.sha256(values.double().cpu().contiguous().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]
