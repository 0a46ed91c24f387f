"""Refuse a device for fitting that this machine lacks, before the model is loaded."""

from __future__ import annotations

import re

import torch

from etx.errors import UsageError


def check(device: object) -> None:
    if not (found := re.fullmatch(r"mps|cuda(?::(0|[1-9][0-9]*))?", device) if isinstance(device, str) else None):
        raise UsageError(
            f"There is no device {device!r} to fit on.", "Give cpu, cuda, cuda:N or mps.", code="bad-option"
        )
    count = int(torch.backends.mps.is_available()) if device == "mps" else torch.cuda.device_count()
    if int(found[1] or 0) >= count:
        raise UsageError(
            f"PyTorch {torch.__version__} finds no device {device} on this machine.",
            "Leave --fit-on out, or check the driver and that this build of PyTorch supports the device.",
            code="bad-option",
        )
