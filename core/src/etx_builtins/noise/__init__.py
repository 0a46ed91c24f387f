"""Models that draw random numbers, as vocoders and samplers do.

Every random operator is written with the two that the runtime has, so the program draws new noise in each call. Those
kernels take no seed. For verification, the model and a copy of the program both read their noise from one table.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import etx

ETX_API = 1


@etx.hookimpl
def get_capture_rewrites() -> list[etx.CaptureRewrite]:
    from etx_builtins.noise import distributions

    return [distributions.REWRITE]


@etx.hookimpl
def wrap_verification(buffer: bytes, methods: list[Any], proceed: Callable[..., dict[str, Any]]) -> dict[str, Any]:
    from etx_builtins.noise import fixed

    if not any(map(fixed.draws_noise, methods)):
        return proceed()
    with fixed.in_pytorch():
        return proceed(buffer=fixed.in_program(buffer))
