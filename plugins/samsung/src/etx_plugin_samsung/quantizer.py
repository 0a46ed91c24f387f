"""ExecuTorch's ``EnnQuantizer``, with its range for sigmoid corrected."""

from __future__ import annotations

import dataclasses

from executorch.backends.samsung.quantizer import EnnQuantizer
from torch.fx import GraphModule
from torchao.quantization.pt2e import FixedQParamsObserver

from etx_plugin_samsung import _compat


class Quantizer(EnnQuantizer):
    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        _compat.decompose_attention(model)
        return super().transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        """Sigmoid's fixed range is written as for uint8. In int8 it is -0.5 to 0.5, which cuts off half the curve."""
        for node in super().annotate(model).graph.nodes:
            annotation = node.meta.get("quantization_annotation")
            spec = getattr(annotation, "output_qspec", None)
            observer = getattr(spec, "observer_or_fake_quant_ctr", lambda: None)()
            if spec and "sigmoid" in str(node.target) and isinstance(observer, FixedQParamsObserver):
                corrected = FixedQParamsObserver.with_args(
                    scale=float(observer.scale),
                    zero_point=spec.quant_min,
                    dtype=spec.dtype,
                    quant_min=spec.quant_min,
                    quant_max=spec.quant_max,
                )
                annotation.output_qspec = dataclasses.replace(spec, observer_or_fake_quant_ctr=corrected)
        return model
