"""A new kind of model for etx: one that calls ``torch.linalg.eigh`` on small matrices. Turn it on with --plugin eigen.

ExecuTorch has no kernel for that operator, so capture replaces it. The sign of an eigenvector is arbitrary, so
verification must compare the outputs that hold one up to their sign.
"""

from __future__ import annotations

from typing import Any

import etx

ETX_API = 1


@etx.hookimpl
def get_capture_rewrites() -> list[etx.CaptureRewrite]:
    from etx_plugin_eigen import jacobi

    return [etx.CaptureRewrite(["aten.linalg_eigh.default"], jacobi.rewrite)]


@etx.hookimpl
def create_output_aligners(method: Any) -> list[etx.OutputAligner]:
    from etx_plugin_eigen import signs

    return signs.aligners_for(method.program)


@etx.hookimpl
def get_environment_variables() -> list[str]:
    return []
