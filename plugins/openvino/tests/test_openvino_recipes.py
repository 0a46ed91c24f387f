import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import etx
from etx_plugin_openvino import check_recipe, quantizer


def export(model, shape, recipe, **arguments):
    samples = [(torch.randn(shape),) for _ in range(4)]
    return etx.export(model.eval(), samples[0], f"openvino/{recipe}", calibration=samples, **arguments)


def test_a_saved_program_runs_from_its_file(tmp_path):
    """The runtime unmaps a segment of a file once it is loaded, and OpenVINO would go on reading its weights there."""
    model = nn.Sequential(nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(), nn.Linear(64, 512))
    result = export(model, (1, 16, 3, 3), "fp32")
    assert result.manifest["verification"]["sqnr_db"] > 100
    assert (result.manifest["backends"], result.manifest["delegation"]["fallback"]) == (["OpenvinoBackend"], [])
    assert result.manifest["backend"]["instruction_set"] == "Intel AVX2"
    code = (
        "import sys, torch; from executorch.runtime import Runtime; program = Runtime.get().load_program(sys.argv[1]);"
        "print(program.load_method('forward').execute([torch.ones(1, 16, 3, 3)])[0].sum().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, result.save(tmp_path / "a.pte")], text=True)
    assert float(printed) == pytest.approx(model(torch.ones(1, 16, 3, 3)).sum().item(), abs=1e-3)


def test_a_number_that_is_read_from_a_tensor_stays_on_the_cpu(module_of):
    model = module_of(lambda _, x: x.tanh() if x.sum().item() > 0 else x * x.max().item())
    manifest = export(model, (4, 8), "fp32").manifest
    assert (manifest["verification"]["status"], manifest["backends"]) == ("passed", ["OpenvinoBackend"])


def saturating():
    """Every weight and every input is at the top of its range, so that a pair of products is as large as it can be."""
    model = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.Flatten(), nn.Linear(64, 64, bias=False))
    for layer in model[::2]:
        layer.weight.data = torch.rand_like(layer.weight) * 0.1 + 0.9
    samples = [(torch.rand(1, 64, 1, 1) * 0.1 + 0.9,) for _ in range(4)]
    skipped = ["common/smooth", "common/equalize", "common/gptq"]
    return etx.export(model.eval(), samples[0], "openvino/int8", calibration=samples, skip_passes=skipped).manifest


def test_int8_does_not_saturate_without_vnni():
    assert saturating()["verification"]["sqnr_db"] > 40


def test_weights_of_eight_bits_would(monkeypatch):
    monkeypatch.setattr(quantizer, "LARGEST_WEIGHT", 127)
    with pytest.raises(etx.VerificationError):
        saturating()


def test_a_transformer_is_stored_in_int8(module_of):
    def encode(self, ids, mask):
        x = self.norm(self.table(ids))
        heads = self.projection(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, attn_mask=mask.bool()[:, None, None])
        return self.output(F.gelu(attended.transpose(1, 2).flatten(2))) + x

    layers = {"projection": nn.Linear(128, 384), "output": nn.Linear(128, 128), "norm": nn.LayerNorm(128)}
    model = module_of(encode, table=nn.Embedding(1000, 128), **layers)
    masks = [torch.arange(8)[None].lt(length).long() for length in (8, 5, 0, 3)]
    samples = [(torch.randint(1000, (1, 8)), mask) for mask in masks]
    manifest = etx.export(model, samples[0], "openvino/int8", calibration=samples).manifest
    assert manifest["quantization"]["weight_share"] == 1
    assert manifest["bytes"] < 1.5 * sum(parameter.numel() for parameter in model.parameters())
    assert manifest["delegation"]["partitions"] == 1
    assert manifest["verification"]["sqnr_db"] > 35


def test_each_row_has_a_range_of_its_own(tmp_path):
    model, x = nn.Linear(64, 32, bias=False), torch.randn(4, 64) * torch.tensor([[1e-4], [1.0], [1e4], [0.0]])
    found = etx.load(export(model, (4, 64), "int8").save(tmp_path / "a.pte"))(x)
    assert ((found - model(x)).norm(dim=1) <= 0.02 * model(x).norm(dim=1) + 1e-20).all()


def test_weights_that_openvino_stores_as_floats_do_not_count(monkeypatch):
    """It has no kernel for a convolution of floats with integer weights, and converts those as it compiles."""
    annotate = quantizer._annotate

    def without_convolutions_inputs(node, specs):
        annotate(node, {source: spec for source, spec in specs.items() if spec.dtype != torch.uint8})

    monkeypatch.setattr(quantizer, "_annotate", without_convolutions_inputs)
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(64, 96))
    manifest = export(model, (1, 32, 3, 3), "int8").manifest
    assert manifest["bytes"] > 4 * model[0].weight.numel()
    assert manifest["quantization"]["weight_share"] == pytest.approx(0.25, abs=0.01)
    assert "stored-in-float" in manifest["warning_codes"]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (x.tanh(), x.clone(), x.flatten() * 1.0), set()),
        (lambda x: x * x.sum() + 0.5, {"sum", "mul"}),
        (lambda x: F.avg_pool2d(x.relu(), 3, 2, 1, ceil_mode=True).remainder(0.7), {"avg_pool2d", "remainder"}),
        (lambda x: F.interpolate(x.relu(), (1, 3), mode="bilinear"), {"upsample_bilinear2d"}),
        (lambda x: (x.relu() > 1).long() * 10**11, {"_to_dim_order_copy", "mul"}),
    ],
)
def test_what_openvino_would_get_wrong(module_of, function, left):
    manifest = export(module_of(lambda _, x: function(x)), (2, 4, 8, 8), "fp32").manifest
    assert manifest["verification"]["status"] == "passed"
    assert {entry["op"].split(".")[1] for entry in manifest["delegation"]["fallback"]} == left


def test_two_exports_are_equal():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)), torch.randn(2, 16)
    assert len({etx.export(model, (x,), "openvino/int8", verify=False).buffer for _ in range(2)}) == 1


def test_nothing_is_reported_to_intel(tmp_path):
    """With no file that says otherwise, the libraries take consent for granted and write an id for this machine."""
    code = """
import sys, etx
def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect", "urllib.Request"):
        print(event)
        raise OSError(event)
sys.addaudithook(refuse)
etx.get_recipe("openvino/int8")
import openvino_telemetry
print(openvino_telemetry.Telemetry().consent)
"""
    dropped = ("CI", "NNCF_CI", "OPENVINO_TELEMETRY_OPTOUT")
    variables = {key: value for key, value in os.environ.items() if key not in dropped} | {"HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split() == ["False"]
    assert not (tmp_path / "intel").exists()


def test_the_class_of_processor_is_in_the_caches_key(monkeypatch):
    usual = check_recipe()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert check_recipe() != usual


def test_without_its_pass_the_weights_are_converted_on_the_cpu():
    manifest = export(nn.Conv2d(4, 4, 3), (1, 4, 8, 8), "int8", skip_passes=["openvino/integers"]).manifest
    assert manifest["verification"]["sqnr_db"] > 30
    assert [entry["op"] for entry in manifest["delegation"]["fallback"]] == [
        "quantized_decomposed.dequantize_per_channel.default"
    ]
