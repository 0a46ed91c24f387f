import pytest
import torch

import etx


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)).eval()


@pytest.fixture
def export(install, model):
    """``export(source, **arguments)`` installs the plugin ``p`` with these hooks, and exports with it turned on."""

    def run(source=None, module=model, example=None, recipe=None, **arguments):
        if source:
            install("p", source)
        example = example or (torch.randn(2, 4),)
        return etx.export(module, example, recipe or etx.ExportRecipe(), **{"plugins": ["p"], **arguments})

    return run


@pytest.fixture
def int8():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    return etx.ExportRecipe(quantization_recipe=etx.QuantizationRecipe(quantizers=[quantizer]))
