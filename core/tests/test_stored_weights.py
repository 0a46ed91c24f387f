"""The manifest's share of quantized weights is that of the saved program."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner

import etx


class WideningBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        weights = edge_program.state_dict.values()
        return PreprocessResult(b"".join(weight.detach().float().numpy().tobytes() for weight in weights))


def export(fold_quantize, partitioners=None):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
    recipe = etx.ExportRecipe(
        quantization_recipe=etx.QuantizationRecipe(quantizers=[quantizer], fold_quantize=fold_quantize),
        lowering_recipe=etx.LoweringRecipe(partitioners=partitioners, check_ir_validity=False),
    )
    x = torch.randn(2, 400)
    return etx.export(torch.nn.Linear(400, 300), (x,), recipe, calibration=[(x,)], verify=False).manifest


@pytest.mark.parametrize("fold_quantize", [True, False])
def test_floats_beside_their_conversion_do_not_count(fold_quantize):
    manifest = export(fold_quantize)
    assert (manifest["bytes"] < 200_000) == fold_quantize
    assert manifest["quantization"]["weight_share"] == fold_quantize
    assert ("stored-in-float" in manifest["warning_codes"]) != fold_quantize


def test_a_backend_that_does_not_say_is_found_out_by_the_size():
    assert "stored-in-float" in export(True, [AllNodePartitioner("WideningBackend", [])])["warning_codes"]
