"""These tests fail when a private name or a format in ``_compat`` moves or changes its meaning."""

import pytest
import torch
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.backends.qualcomm.utils import utils
from torch import nn

import etx
from etx._compat import executorch_compat as core
from etx_plugin_qualcomm import _compat
from etx_plugin_qualcomm.lowering.backend import EtxQnnBackend
from etx_plugin_qualcomm.lowering.encodings import Encoding
from etx_plugin_qualcomm.lowering.graph import QnnGraph, Value
from etx_plugin_qualcomm.options import SOCS
from etx_plugin_qualcomm.quantization.gradients import backward


def test_the_builders_make_records():
    graph, encoding = QnnGraph(SOCS["SM8650"]), Encoding(0.5, 3, 0, 65535)
    x = graph.encoded(graph.input((2, 4), torch.float32), encoding)
    result = Value.of(graph.add(_compat.SOFTMAX, [x.node, 1], (2, 4), encoding), (2, 4), encoding)
    narrow = graph.encoded(result, Encoding(0.5, 3, 0, 255))
    assert (narrow.node.target, x.node.target) == (_compat.CAST, _compat.quantized.quantize_per_tensor.default)
    assert narrow.node.meta[_compat.ENCODING]["quant_max"] == 255
    made = _compat.build(graph.finish([(narrow, torch.float32)]))
    assert [item.kind for item in made] == ["Quantize", "Softmax", "Convert", "Dequantize"]
    # The runtime finds a partition's inputs, their order and its outputs by these beginnings of their names.
    assert made[0].inputs[0].arguments[0].startswith("input_0_")
    assert made[-1].outputs[0].arguments[0].startswith("output_")
    assert _compat.activation((2,), torch.bool).shape == (2,)
    assert _compat.edge.relu.default.__name__ == "aten.relu.default"


@pytest.mark.parametrize("soc", ["SM8350", "SM8850"])
def test_the_options_name_the_chip(soc):
    (spec,) = _compat.compile_specs(_compat.compile_options(soc, True))
    options = flatbuffer_to_option(spec.value)
    assert (options.soc_info.soc_model.name, options.soc_info.htp_info.htp_arch) == (soc, SOCS[soc].arch)
    assert options.backend_options.htp_options.precision.name == "kHtpFp16"


@pytest.mark.parametrize("is_float", [False, True])
def test_a_phone_gets_the_settings_of_executorchs_own_flow(is_float, monkeypatch):
    """They hold all that only a phone reads: the size of its fast memory, its clocks, and the use of shared buffers."""
    monkeypatch.setattr(utils, "setup_qnn_sdk", lambda: None)
    for soc in ("SM8450", "SM8750"):
        htp = utils.generate_htp_compiler_spec(use_fp16=is_float)
        wanted = utils.generate_qnn_executorch_compiler_spec(utils.get_soc_to_chipset_map()[soc], htp)
        assert _compat.compile_specs(_compat.compile_options(soc, is_float)) == wanted


@pytest.mark.parametrize("soc", ["SM7675", "SM8635"])
def test_a_chip_that_executorch_does_not_know_is_refused(soc):
    """ExecuTorch 1.5.1 lacks these two."""
    known = _compat.known_socs()
    assert all(known.get(name, 73) == chip.arch for name, chip in SOCS.items())
    assert SOCS.keys() - known.keys() <= {"SM7675", "SM8635"}
    if soc not in known:
        with pytest.raises(etx.UsageError, match="does not know"):
            etx.get_recipe("qualcomm/int8", soc=soc)


def test_equal_partitions_have_the_runtimes_id_and_signatures_of_their_own():
    layer = nn.Linear(8, 8)
    model = nn.Sequential(layer, nn.Hardshrink(), layer).eval()
    samples = [(torch.randn(2, 8),) for _ in range(2)]
    program = core.read_program(
        etx.export(model, samples[0], "qualcomm/fp16", calibration=samples, verify=False).buffer
    ).program
    assert _compat.as_qnn_partitions in etx.get_recipe("qualcomm/fp16").lowering_recipe.cpu_passes
    assert EtxQnnBackend.__name__ == _compat.OWN_BACKEND
    assert {item.id for item in program.execution_plan[0].delegates} == {_compat.RUNTIME_BACKEND}
    first, second = (bytes(item.data) for item in program.backend_delegate_data)
    assert first[:4] == (0x5678ABCD).to_bytes(4, "little")
    assert _compat.with_signature(first, second[4:12])[:12] == second[:12] != first[:12]
    assert int.from_bytes(_compat.without_signature(first)[:8], "little") == len(first) - 256


def test_decompositions_are_found():
    x = torch.tensor([-1.0, 7.0])
    assert _compat.decomposition(torch.ops.aten.relu6.default)(x).tolist() == [0, 6]
    assert _compat.decomposition(torch.ops.aten.silu.default)(x).allclose(x * x.sigmoid())
    assert _compat.decomposition(torch.ops.aten.relu.default) is None
    assert _compat.ATEN_CAST(x, dtype=torch.int32).tolist() == [-1, 7]


def test_blocks_have_a_scale_each():
    observer = _compat.block_observer((1, 16))(dtype=torch.int8, quant_min=-7, quant_max=7)
    observer(torch.randn(3, 32))
    assert observer.calculate_qparams()[0].shape == (3, 2)
    assert "dequantize_affine" in _compat.in_blocks().__name__


def test_gradients_are_those_of_autograd():
    x = torch.randn(1, 6, requires_grad=True) * 1
    middle = (x + torch.randn(4, 6)).sort().values
    y, weights = torch.cat(middle.chunk(2, 1)).softmax(-1) * x.sum(), torch.randn(8, 3)
    assert backward([(torch.ops.aten.copy(torch.zeros(1, 6), x), torch.ones(1, 6))], {"x": x}).keys() <= {"x"}
    assert _compat.result_shapes(y.grad_fn) == [[8, 3]]
    found = backward([(y, weights)], {"x": x, "middle": middle})
    for got, wanted in zip(found.values(), torch.autograd.grad(y, [x, middle], weights), strict=True):
        assert torch.allclose(got, wanted, atol=1e-6)
