"""Quantization-aware training, through the function that the user gives with ``--train``."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import etx

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from etx.job.method import Method
    from etx.job.plan import Plan
    from etx.job.recorder import Recorder

ETX_API = 1


@etx.hookimpl
def wrap_calibration(
    method: Method, plan: Plan, recorder: Recorder, proceed: Callable[[], tuple[Method, GraphModule]]
) -> tuple[Method, GraphModule]:
    if not plan.will_train:
        return proceed()
    from etx_builtins.training.train import calibrate_and_train

    return calibrate_and_train(method, plan, recorder, proceed)
