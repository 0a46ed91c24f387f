"""Copy the user's model, so that nothing an export does can change the original."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch

from etx.errors import UsageError, boundary


def copy_for_inference(module: torch.nn.Module, share_parameters: bool = False) -> torch.nn.Module:
    """Return a copy of ``module`` in eval mode. Buffers are never shared, because running a model may change them."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise UsageError(
            "The model has lazy layers whose weights do not exist yet.",
            "Run it once before the export.",
            code="unsupported-model",
        )
    if devices := {tensor.device.type for tensor in tensors} - {"cpu"}:
        raise UsageError(
            f"The model has weights on the {devices.pop()} device.",
            "Load it on the CPU: model.cpu().",
            code="unsupported-model",
        )
    memo: dict[int, Any] = {id(parameter): parameter for parameter in module.parameters()} if share_parameters else {}
    for owner in module.modules():
        for value in (*vars(owner).values(), *owner.buffers(recurse=False)):
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # As after weight_norm. deepcopy refuses it.
                memo[id(value)] = value.detach().clone()
    with boundary("The model could not be copied", "Remove what copy.deepcopy cannot copy.", code="unsupported-model"):
        try:
            result = copy.deepcopy(module, dict(memo))
        except TypeError:
            result = copy.deepcopy(module, memo | _uncopyable(module))
        with contextlib.suppress(NotImplementedError):  # Exported graphs refuse this; their mode is set later.
            result.eval()
    if not share_parameters:
        for tensor in (*result.parameters(), *result.buffers()):
            # Channels-last weights would make the program's own tensors channels-last, which most kernels refuse.
            if type(tensor.data) is torch.Tensor and tensor.layout == torch.strided and tensor.dim() > 1:
                if tensor.stride() != torch.empty(tensor.shape, device="meta").stride():
                    tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.data)
    return result


def _uncopyable(module: torch.nn.Module) -> dict[int, Any]:
    """Return, by id, the attributes that cannot be copied, such as locks and open files. The copy shares them."""
    own = set(vars(torch.nn.Module()))
    shared = {}
    for owner in module.modules():
        for name, value in vars(owner).items():
            if name not in own:
                try:
                    copy.deepcopy(value, {id(other): other for other in module.modules()})
                except TypeError:
                    shared[id(value)] = value
    return shared
