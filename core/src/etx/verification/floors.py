"""These are the default floors: the least accuracy that passes when the user sets none."""

from __future__ import annotations

from etx.job.method import Method
from etx.job.request import Floors

FLOAT_FLOOR_DB = 60.0
HALF_FLOOR_DB = 25.0
QUANTIZED_FLOOR_DB = 10.0
AGREEMENT_FLOOR = 0.8
WARNING_DB = 20.0
WARNING_AGREEMENT = 0.9


def default_floor(method: Method, floors: Floors) -> float:
    if floors.recipe_sqnr is not None:
        return floors.recipe_sqnr
    if method.is_quantized:
        return QUANTIZED_FLOOR_DB
    return HALF_FLOOR_DB if method.is_half else FLOAT_FLOOR_DB


def floor_for_probes(method: Method, floors: Floors) -> float:
    """Return the SQNR floor for probes. A probe is not a real input, so the user can lower this but not raise it."""
    usual = default_floor(method, floors)
    return usual if floors.min_sqnr is None else min(usual, floors.min_sqnr)
