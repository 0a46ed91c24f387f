"""These tests fail when a private name or a format in ``_compat`` moves or changes its meaning."""

import os

import torch
from executorch.exir import to_edge

import etx
from etx._compat import executorch_compat as core
from etx_plugin_openvino import _compat, description


def test_the_compiler_is_replaced_only_while_lowering():
    usual = _compat.OpenvinoBackend.preprocess
    with _compat.compiling_with(bytes):
        assert _compat.OpenvinoBackend.preprocess([1, 2], []).processed_bytes == b"\1\2"
    assert _compat.OpenvinoBackend.preprocess == usual
    assert {"aten.convolution.default", "aten.view_copy.default"} <= _compat.OPERATORS


def test_openvino_reads_that_each_layer_keeps_its_precision():
    """It drops an attribute that it does not know, so one that it writes out again is one that it has understood."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(-1))
    buffer = etx.export(model, (torch.randn(2, 8),), "openvino/fp32", verify=False).buffer
    (partition,) = core.read_program(buffer).program.backend_delegate_data
    written = []
    callbacks = {"CACHE_ENCRYPTION_CALLBACKS": [lambda xml: written.append(xml) or xml, _compat.scrambled]}
    _compat.openvino.Core().import_model(bytes(partition.data), "CPU", callbacks).export_model()
    network = description.read(written[0])
    layers = [layer for layer in network.iter("layer") if layer.get("type") in ("FullyConnected", "SoftMax")]
    assert len(layers) == 2
    assert all(_compat.KEEP_PRECISION in [item.attrib for item in layer.find("rt_info")] for layer in layers)


def test_telemetry_stays_off_after_its_variables_are_put_back():
    import openvino_telemetry

    assert not {"OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI"} & set(os.environ)
    assert not openvino_telemetry.Telemetry().consent


def test_a_partition_is_converted(module_of):
    program = torch.export.export(module_of(lambda _, x: x.relu().half()), (torch.ones(2),))
    assert _compat.ATEN_CAST in {node.target for node in program.run_decompositions().graph.nodes}
    partition = to_edge(program).exported_program()
    assert {_compat.edge.relu.default, _compat.EDGE_CAST} <= {node.target for node in partition.graph.nodes}
    assert "Relu" in {layer.get_type_name() for layer in _compat.converted(partition).get_ops()}
    assert _compat.quantized.quantize_per_tensor.default(torch.ones(1), 0.5, 0, -8, 7, torch.int8) == 2
    assert _compat.BACKEND == "OpenvinoBackend"


def test_generated_kernels_can_be_turned_off(module_of):
    def kinds(config):
        program = torch.export.export(module_of(lambda _, x: (x.exp() + x).sigmoid() * x), (torch.ones(1, 8, 64, 64),))
        model = _compat.converted(to_edge(program).exported_program())
        layers = _compat.openvino.Core().compile_model(model, "CPU", config).get_runtime_model().get_ops()
        return {layer.get_rt_info()["layerType"].astype(str) for layer in layers}

    assert "Subgraph" not in kinds(_compat.NO_GENERATED_KERNELS)
    assert "Subgraph" in kinds({})
