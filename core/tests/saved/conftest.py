import sys
import textwrap
from pathlib import Path

import pytest

import etx

MODELS = """
import torch
from torch import nn

import etx

def net(seed=0, outputs=5):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, outputs)).eval(), (torch.rand(2, 16),)

def other():
    return net(1)

def wider():
    return net(outputs=6)

def bare():
    return net()[0]

def image():
    return nn.Conv2d(3, 4, 3).eval(), (torch.rand(1, 3, 8, 8),)

def two():
    return etx.Model({"first": net()[0], "second": net()[0]}, {"first": net()[1], "second": net()[1]})

def tuned():
    model, example = net()
    model[2].weight.data *= 1 + 0.05 * torch.randn(5, 32)
    return model, example
"""


@pytest.fixture
def models(cli):
    """``models.py`` in the working folder. ``models(file, factory)`` exports one of them on portable kernels."""
    Path("models.py").write_text(textwrap.dedent(MODELS))

    def export(file, factory="net", recipe=None, **arguments):
        result = etx.export(f"models.py:{factory}", recipe=recipe or etx.ExportRecipe(), **arguments)
        result.save(file)
        return result

    yield export
    sys.modules.pop("models", None)


@pytest.fixture
def int8():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    return etx.ExportRecipe(
        quantization_recipe=etx.QuantizationRecipe(quantizers=[quantizer]),
        lowering_recipe=etx.LoweringRecipe(partitioners=[XnnpackPartitioner()]),
    )


@pytest.fixture
def npu(install):
    """The recipe ``chip/npu``, whose programs only their export can run."""
    source = """
        @hook
        def get_supported_recipes():
            return [etx.RecipeSpec("npu", "An NPU")]

        @hook
        def create_recipe():
            return etx.ExportRecipe()

        def refuse(program, method):
            raise etx.UnavailableError("It is compiled for a device.", code="no-runner")

        @hook
        def create_runner(context):
            return etx.Runner("source", etx.get_runner("executorch").load if context else refuse, "Its source was run.")
    """
    install("chip", source)
