import torch

import etx
from etx import _compat as core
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
