"""VGF with Arm's real converter, on the emulation layer and Mesa's Vulkan driver for the CPU."""

import importlib.metadata
import os
import sys

import numpy as np
import pytest
import torch
from executorch.backends.arm.vgf.backend import VgfBackend
from torch import nn

import etx
from etx_plugin_arm.compilers import tools
from etx_plugin_arm.emulation import layer, runner

IS_1_5 = importlib.metadata.version("executorch").startswith("1.5.")
X = torch.linspace(-2, 2, 16).reshape(2, 8)


@pytest.fixture(autouse=True)
def _emulation():
    if not (check := layer.check()).ok:
        assert not os.environ.get("CI"), check
        pytest.skip(f"needs {check.name}. {check.remedy}")


def test_the_saved_file_is_verified_and_runs_whatever_layers_the_user_has(cli, monkeypatch):
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    monkeypatch.delenv("VK_LAYER_PATH", raising=False)
    manifest = cli("export", "demo:digits", "-r", "arm/vgf-int8", "-o", "a.pte", "--max-samples", "16", "--json").json
    checked = manifest["verification"]
    assert (manifest["backends"], checked["runner"]) == (["VgfBackend"], "vulkan-emulation-layer")
    assert ("scenario runner" if IS_1_5 else "ExecuTorch's VGF backend") in checked["note"]
    assert checked["sqnr_db"] > 33
    assert manifest["backend"]["vgf_version"] == "0.5.0"
    assert ("ML SDK 0.11" in str(manifest["warnings"])) == IS_1_5
    again = cli("verify", "a.pte", "demo:digits", "--max-samples", "16", "--json").json
    assert (again["status"], again["runner"]) == ("passed", "vulkan-emulation-layer")

    one, variables = np.zeros((1, 1, 8, 8), np.float32), dict(os.environ)
    one[..., 3:5] = 1
    logits = etx.load("a.pte")(torch.from_numpy(one))
    assert (int(logits.argmax()), dict(os.environ)) == (1, variables)
    np.savez("in.npz", one)
    assert cli("run", "a.pte", "--inputs", "in.npz", "-o", "out.npz").code == 0
    np.testing.assert_array_equal(next(iter(np.load("out.npz").values())), logits)


def test_attention_with_several_inputs_and_outputs(module_of):
    def attend(net, x, memory, scale):
        mixed = net.attention(x, memory, memory, need_weights=False)[0]
        return mixed * scale, x > 0

    model = module_of(attend, attention=nn.MultiheadAttention(8, 2, batch_first=True)).eval()
    manifest = etx.export(model, (X[None], torch.randn(1, 3, 8), torch.tensor(0.5)), "arm/vgf-fp32").manifest
    assert manifest["verification"]["runner"] == "vulkan-emulation-layer"
    assert manifest["verification"]["sqnr_db"] > 100


def test_a_fault_in_the_vgf_is_found_and_the_verdict_on_the_tosa_says_that_it_was_not_run(monkeypatch, tmp_path):
    model = nn.Linear(8, 4)
    weight = model.weight.detach()[0, 0].numpy()

    def convert_wrongly(convert, *arguments):
        payload = convert(*arguments)
        assert payload.count(weight.tobytes()) == 1
        return payload.replace(weight.tobytes(), (weight + np.float32(0.25)).tobytes())

    with etx.patch(VgfBackend, "_compile_tosa_flatbuffer", convert_wrongly):
        with pytest.raises(etx.VerificationError, match="SQNR"):
            etx.export(model, (X,), "arm/vgf-fp32")
        with_a_driver = tools.checks("vgf")
        for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
            monkeypatch.setenv(name, str(tmp_path / "no driver.json"))
        result = etx.export(model, (X,), "arm/vgf-fp32")
    checked = result.manifest["verification"]
    assert (checked["status"], checked["runner"]) == ("passed", "tosa-reference-model")
    assert all(words in checked["note"] for words in ("VGF was not run", "mesa-vulkan-drivers", "VK_DRIVER_FILES"))
    assert tools.checks("vgf") != with_a_driver  # So the cache does not answer with the other verdict.
    result.save(tmp_path / "a.pte")
    with pytest.raises(etx.UnavailableError, match="mesa-vulkan-drivers"):
        etx.load(tmp_path / "a.pte")(X)


def test_a_custom_shader_is_verified_on_the_layer_alone(module_of, monkeypatch):
    model = module_of(lambda _, image, grid: nn.functional.grid_sample(image, grid.tanh(), align_corners=False))
    inputs = (torch.randn(1, 4, 6, 6), torch.randn(1, 5, 5, 2))
    assert etx.export(model, inputs, "arm/vgf-fp32").manifest["verification"]["status"] == "passed"
    monkeypatch.setitem(sys.modules, "vgfpy", None)
    checked = etx.export(model, inputs, "arm/vgf-fp32").manifest["verification"]
    assert (checked["status"], "custom operator" in checked["note"]) == ("unverified", True)


def test_grid_sample_stays_on_the_cpu_in_int8(module_of):
    model = module_of(lambda _, image, grid: nn.functional.grid_sample(image * 2, grid.tanh(), align_corners=False))
    samples = [(torch.randn(1, 4, 6, 6), torch.randn(1, 5, 5, 2)) for _ in range(4)]
    manifest = etx.export(model, samples[0], "arm/vgf-int8", calibration=samples).manifest
    assert manifest["verification"]["sqnr_db"] > 25
    assert "grid_sampler" in str(manifest["delegation"]["fallback"])


def test_without_the_layer_the_verdict_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "vgfpy", None)  # Python then reports the module as absent.
    checked = etx.export(nn.Linear(8, 4), (X,), "arm/vgf-fp32").manifest["verification"]
    assert (checked["status"], checked["runner"]) == ("passed", "tosa-reference-model")
    assert "pip install ai-ml-sdk-vgf-library~=0.11.0, and" in checked["note"]


def test_an_input_that_the_tosa_reference_model_refuses_still_fails():
    def refuse(inputs):
        raise etx.RunError("The graph breaks a rule.")

    result = etx.export(nn.Linear(8, 4), (X,), "arm/vgf-fp32", verify=False)
    assert runner.create(None).load(result.buffer, "forward")([X])[0].shape == (2, 4)
    run = runner.create(etx.Runner("tosa", lambda program, method: refuse)).load(result.buffer, "forward")
    with pytest.raises(etx.RunError, match="breaks a rule"):
        run([X])
