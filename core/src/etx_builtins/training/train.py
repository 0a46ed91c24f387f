"""Run quantization-aware training with the user's function."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch.fx import GraphModule

from etx.data.samples import Sample
from etx.errors import ExportError, UsageError, boundary
from etx.job.method import Calibration, Function, Method
from etx.job.plan import Plan
from etx.job.recorder import Recorder
from etx.program import structure
from etx.program.signature import Signature
from etx.registry.functions import find_function
from etx.spec.context import Context
from etx.steps.capture import modes
from etx.steps.quantize.pt2e import keeping_state, prepare
from etx_builtins.precision.clamps import observed_after_clamps


class Trainable(torch.nn.Module):
    """A wrapper of the prepared graph that is called like the user's model, and supports ``train()`` and ``eval()``."""

    def __init__(self, graph: GraphModule, signature: Signature) -> None:
        super().__init__()
        self.graph_module = graph
        self.signature = signature
        self.calls = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return structure.rebuild(self.signature.returns, self.graph_module(*self.signature.bind(args, kwargs)))

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        modes.set_training(self.graph_module, mode)
        return self


def calibrate_and_train(
    method: Method, plan: Plan, recorder: Recorder, calibrate: Callable[[], tuple[Method, GraphModule]]
) -> tuple[Method, GraphModule]:
    """Return the trained method and its module. If there are samples, training starts from their ranges."""
    given = plan.request.train
    function: Any = find_function(given) if isinstance(given, str) else given
    if method.model.calibration is not None or method.group.model.calibration is not None:
        method, module = calibrate()
    else:
        module = prepare(method, plan, lambda: [Sample("the example", method.example)], {})
    with keeping_state(module, method) as reset_state, observed_after_clamps(module):
        return _train(module, method, function, reset_state, plan.context, recorder), module


def _train(
    module: GraphModule,
    method: Method,
    function: Callable[[Any], object],
    reset_state: Callable[[], None],
    context: Context,
    recorder: Recorder,
) -> Method:
    """Have the user's ``function`` train ``module`` in place."""
    recorder.progress("Training")
    trainable = Trainable(module, method.signature).train()
    with boundary(
        "The training function failed",
        "Correct it. A batch size that varies needs a dynamic axis.",
        code="training-failed",
    ):
        with torch.enable_grad():
            function(trainable)
    if not trainable.calls:
        raise UsageError(
            "The training function never ran the model that it was given.",
            "Train its argument, in place.",
            code="training-failed",
        )
    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise ExportError(
            "Training left NaN or Inf in the weights.", "Lower the learning rate.", code="training-failed"
        )
    trainable.eval().zero_grad()
    for buffer in module.buffers():  # The model may have computed its state with gradients.
        buffer.detach_()
    reset_state()

    # The user's own model does not have the trained weights, so it cannot be the reference.
    trained = _without_quantization(module)
    context.note("The program is compared with the trained weights in float, not with the model before training.")
    calibration = replace(method.calibration or Calibration(""), source="training")
    return replace(method, reference=lambda: _as_function(copy.deepcopy(trained)), stages=(), calibration=calibration)


def _without_quantization(module: GraphModule) -> GraphModule:
    from torchao.quantization.pt2e import FakeQuantizeBase

    result = copy.deepcopy(module)
    for layer in result.modules():
        if isinstance(layer, FakeQuantizeBase):
            layer.disable_fake_quant()
            layer.disable_observer()
    return result


def _as_function(module: GraphModule) -> Function:
    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            return [output.clone() for output in module(*inputs)]

    return run
