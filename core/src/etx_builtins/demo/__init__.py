"""The scheme ``demo:``, whose model needs no download."""

from __future__ import annotations

import etx

ETX_API = 1


@etx.hookimpl
def get_model_schemes() -> list[str]:
    return ["demo"]


@etx.hookimpl
def load_model(reference: str) -> etx.Model:
    from etx_builtins.demo import digits

    return digits.load(reference)
