from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

import etx
from etx._compat import executorch_compat

OPERATORS = {code: name for name, code in vars(Op).items() if name.isupper()}


@dataclass
class Flatbuffers:
    """The TOSA in a saved program."""

    blocks: list

    @classmethod
    def of(cls, buffer):
        payloads = [bytes(item.data) for item in executorch_compat.read_program(buffer).program.backend_delegate_data]
        return cls([TosaGraph.GetRootAs(payload).Regions(0).Blocks(0) for payload in payloads])

    def _operators(self):
        return [(block, block.Operators(index)) for block in self.blocks for index in range(block.OperatorsLength())]

    def count(self, name):
        return sum(OPERATORS[operator.Op()] == name for _, operator in self._operators())

    def constants(self, name, position, dtype):
        """That input of each operator of this name."""
        return [
            np.frombuffer(tensor.DataAsNumpy().tobytes(), dtype)[: tensor.Shape(0)]
            for block, operator in self._operators()
            if OPERATORS[operator.Op()] == name
            for tensor in map(block.Tensors, range(block.TensorsLength()))
            if tensor.Name() == operator.Inputs(position)
        ]


@pytest.fixture
def runner_libraries():
    """Arm's runner reads a program back into a graph, which takes these."""
    return ["executorch.exir", "torchao.quantization.pt2e"]


@pytest.fixture
def tosa_in():
    return Flatbuffers.of


@pytest.fixture
def export():
    """Export, calibrated and verified on ``data``: a tensor, or the shape of random ones."""

    def run(model, data, recipe="tosa-int8", **arguments):
        samples = [(data,)] if isinstance(data, torch.Tensor) else [(torch.randn(data),) for _ in range(4)]
        return etx.export(model, samples[0], f"arm/{recipe}", calibration=samples, **arguments)

    return run


@pytest.fixture
def between_convolutions(module_of):
    def make(function, channels=4):
        torch.manual_seed(0)
        first, second = (torch.nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        return torch.nn.Sequential(first, module_of(lambda _, x: function(x)), second).eval()

    return make
