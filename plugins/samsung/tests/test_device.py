"""Level 3: stand-in bridges, which really execute the pushed preview program."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import etx
from etx_plugin_samsung import SamsungTester

PREVIEW = "samsung/preview-a8w8"


class Two(torch.nn.Module):
    def forward(self, x, y):
        return x + y, (x * y).relu().mean(1)


INPUTS = (torch.linspace(-1, 2, 12).reshape(3, 4), torch.linspace(3, -1, 12).reshape(4, 3).t())


def export(options, model=None, inputs=INPUTS):
    arguments = {"calibration": [inputs], "skip_passes": ["samsung/forecast"]} if not isinstance(model, dict) else {}
    return etx.export(model or Two(), inputs, PREVIEW, options=options, **arguments).manifest


def test_verification_over_adb_with_a_chosen_serial_and_timings(phone, tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICES", "emulator-5554\tdevice\nR5CX\tdevice")
    checked = export(phone("adb:R5CX"))["verification"]
    assert (checked["status"], checked["runner"]) == ("passed", "enn_executor_runner over adb")
    assert checked["sqnr_db"] == pytest.approx(checked["simulated_sqnr_db"], abs=0.01)
    assert checked["figures"]["load_ms"] == 2.5
    assert checked["figures"]["latency_ms"] > 0
    assert all(line.startswith("adb -s R5CX ") for line in (tmp_path / "phone.log").read_text().splitlines()[1:])


def test_the_tester_over_the_device_farm(phone, tmp_path):
    tester = SamsungTester(Two(), INPUTS, preview=True, options=phone("devicefarm")).quantize().export()
    tester.to_edge_transform_and_lower().to_executorch().run_method_and_compare_outputs()
    assert "--input 'input_0.bin input_1.bin'" in (tmp_path / "phone.log").read_text()


@pytest.mark.parametrize(
    ("device", "attached", "message"),
    [
        ("adb", "", "no device"),
        ("adb", "A\tdevice\nB\tdevice", r"(?s)several devices: A, B.*adb:SERIAL"),
        ("adb:C", "A\tdevice", "no device with the serial C"),
        ("adb", "A\tunauthorized", "A is unauthorized"),
    ],
)
def test_no_usable_device(phone, monkeypatch, device, attached, message):
    monkeypatch.setenv("DEVICES", attached)
    with pytest.raises(etx.VerificationError, match=message):
        export(phone(device))


@pytest.mark.parametrize("device", ["adb", "devicefarm"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fails", "enn_executor_runner failed with exit code 1: E executorch: NPU is busy"),
        ("short", "output_0.bin has 4 bytes, not 48"),
        ("missing", "output_0.bin is missing"),
        ("hangs", "enn_executor_runner timed out after 3 seconds"),
    ],
)
def test_a_runner_that_goes_wrong(phone, monkeypatch, device, fault, message):
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(etx.VerificationError, match=message):
        export(phone(device) | ({"device_timeout": 3} if fault == "hangs" else {}))


def test_ctrl_c_cleans_the_device(phone, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "hangs")
    flags = [part for key, value in phone().items() for part in ("-O", f"{key}={value}")]
    command = [sys.executable, "-m", "etx", "export", "demo:digits", "-r", PREVIEW, "-o", tmp_path / "a.pte", *flags]
    with subprocess.Popen(command) as process:
        while not (tmp_path / "phone.started").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_no_bridge_is_started_unless_a_device_is_configured(phone, sdk, tmp_path, cli):
    assert export({})["verification"]["runner"] == "executorch"
    assert cli("export", "demo:digits", "-r", "samsung/enn-fp16", "-o", "a.pte").code == 0
    assert not (tmp_path / "phone.log").exists()


def test_a_device_with_no_runner_is_refused_before_any_work(phone, cli):
    cli("export", "gone.py:m", "-r", PREVIEW, "-O", "device=adb", "-o", "a.pte").assert_error(4, "enn_executor_runner")


def test_a_model_with_state_is_unverified(phone, module_of):
    model = module_of(lambda self, x, y: (x + y) * self.count.add_(1), count=torch.ones(1))
    with pytest.warns(etx.EtxWarning, match="model with state"):
        assert export(phone(), model)["verification"]["status"] == "unverified"


@pytest.mark.hardware
@pytest.mark.parametrize("recipe", ["samsung/enn-a8w8", "samsung/enn-fp16"])
def test_on_the_real_sdk_and_a_real_phone(recipe):
    options = {"chipset": os.environ.get("ETX_SAMSUNG_CHIPSET", "E9955")}
    checked = etx.export("demo:digits", recipe=recipe, options=options, min_agreement=0.97).manifest["verification"]
    assert checked["figures"]["latency_ms"] > 0
