import pytest

import etx
from etx._compat import executorch_compat
from etx_plugin_coreml import _compat
from etx_plugin_coreml.package import Package


@pytest.fixture
def runner_libraries():
    return ["etx_plugin_coreml.evaluation.partition"]


class Saved:
    """An exported program, which runs on the evaluator in this process and shows what its payloads hold."""

    def __init__(self, result):
        self.buffer, self.manifest = result.buffer, result.manifest
        self.delegation, self.backend = result.manifest["delegation"], result.manifest["backend"]
        self.payloads = [
            bytes(x.data) for x in executorch_compat.read_program(self.buffer).program.backend_delegate_data
        ]
        self.reasons = {item["op"]: item["reason"] for item in self.delegation["fallback"]}

    def load(self):
        return etx.Program(self.buffer, self.manifest, runner=etx.get_runner("coreml/mil"))

    def specification(self, index=0):
        return _compat.ct.proto.Model_pb2.Model.FromString(bytes(Package.from_bytes(self.payloads[index]).model))

    def operations(self):
        """Return the type of each MIL operator that is no constant, with the type of its result."""
        (block,) = self.specification().mlProgram.functions["main"].block_specializations.values()
        name = _compat.ct.proto.MIL_pb2.DataType.Name
        found = (item for item in block.operations if item.type != "const" and item.outputs)
        return [(item.type, name(item.outputs[0].type.tensorType.dataType)) for item in found]


@pytest.fixture
def export():
    def run(model, samples, recipe="fp16", **arguments):
        arguments.setdefault("calibration", samples)
        return Saved(etx.export(model, samples[0], f"coreml/{recipe}", **arguments))

    return run


@pytest.fixture
def sqnr():
    def measure(expected, actual):
        expected, actual = expected.detach().double(), actual.double()
        assert expected.shape == actual.shape
        return etx.decibels(float(expected.square().sum()), float((actual - expected).square().sum()))

    return measure
