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
from etx_plugin_samsung.phone import connection

PREVIEW = "samsung/preview-a8w8"
WIRELESS = "adb-R5CX-9tP4nl (2)._adb-tls-connect._tcp"
DENIED = "no permissions (user in plugdev group; are your udev rules wrong?); see [the manual]"


class Two(torch.nn.Module):
    def forward(self, x, y):
        return x + y, (x * y).relu().mean(1)


INPUTS = (torch.linspace(-1, 2, 12).reshape(3, 4), torch.linspace(3, -1, 12).reshape(4, 3).t())


def export(options, model=None, inputs=INPUTS):
    arguments = {"calibration": [inputs], "skip_passes": ["samsung/forecast"]} if not isinstance(model, dict) else {}
    return etx.export(model or Two(), inputs, PREVIEW, options=options, **arguments).manifest


def test_outputs_are_those_of_one_inference_and_timings_those_of_many(phone, tmp_path, monkeypatch):
    # Each run of the double imports torch, so the probes of other values are left out.
    monkeypatch.setattr("etx.verification.probes.with_other_values", lambda *_: [])
    monkeypatch.setenv("DEVICES", f"emulator-5554\tdevice\n{WIRELESS}\tdevice")
    checked = export(phone(f"adb:{WIRELESS}"))["verification"]
    assert (checked["status"], checked["runner"]) == ("passed", "enn_executor_runner over adb")
    assert checked["sqnr_db"] == pytest.approx(checked["simulated_sqnr_db"], abs=0.01)
    assert checked["figures"] == {"init_ms": 1.5, "load_ms": 2.5, "latency_ms": 14}
    assert all(line.startswith(f"adb -s {WIRELESS} ") for line in (tmp_path / "phone.log").read_text().splitlines()[1:])


def test_the_tester_over_the_device_farm_with_a_later_runner(phone, tmp_path, monkeypatch):
    """Downloads are late, --num_executions 0 infers nothing, and the timed run fails."""
    monkeypatch.setenv("RUNNER", "later")
    monkeypatch.setenv("FAULT", "repeats")
    tester = SamsungTester(Two(), INPUTS, preview=True, options=phone("devicefarm")).quantize().export()
    tester.to_edge_transform_and_lower().to_executorch().run_method_and_compare_outputs()
    assert "--input 'input_0.bin input_1.bin'" in (tmp_path / "phone.log").read_text()


@pytest.mark.parametrize(
    ("device", "variable", "attached", "flags"),
    [
        ("adb", "B", "A\tdevice\nB\tdevice", ("-s", "B")),
        ("adb:A", "B", "A\tdevice\nB\tdevice", ("-s", "A")),
        ("adb", "", f"A\t{DENIED}\n{WIRELESS}\tdevice", ("-s", WIRELESS)),
        ("adb:my-phone", "", "A\tdevice\nmy-phone:5555\tdevice", ("-s", "my-phone")),
        ("adb", "", "(no serial number)\tdevice", ()),
    ],
)
def test_the_device_is_the_one_that_adb_would_choose(phone, monkeypatch, device, variable, attached, flags):
    monkeypatch.setenv("DEVICES", attached)
    monkeypatch.setenv("ANDROID_SERIAL", variable)
    bridge = connection.connect(device, 30)
    assert (bridge.program, bridge.shell("Greeting", "echo hello")) == (("adb", *flags), "hello\n")


@pytest.mark.parametrize(
    ("device", "answer", "message"),
    [
        ("adb", "", "no device"),
        ("adb", "A\tdevice\nB\tdevice", r"several devices: A, B.*adb:SERIAL"),
        ("adb", "A\tdevice\nA\tdevice", "several devices: A, A"),
        ("adb:C", "A\tdevice", "no device with the serial C"),
        ("adb", "A\tunauthorized", "A is unauthorized"),
        ("adb", f"A\t{DENIED}", r"may not open the device A: no permissions \(user in plugdev.*Add a udev rule"),
        ("devicefarm", "Waiting: 3 in the queue", "no device: Waiting: 3 in the queue.*devicefarm-cli -Q"),
        ("devicefarm", "Device is NOT assigned", "no device: Device is NOT assigned"),
        ("devicefarm", "Please log in", "no device: Please log in"),
    ],
)
def test_no_usable_device(phone, monkeypatch, device, answer, message):
    monkeypatch.setenv("RESERVATION" if device == "devicefarm" else "DEVICES", answer)
    with pytest.raises(etx.RunError, match=f"(?s){message}") as error:
        connection.connect(device, 30)
    assert error.value.code == "samsung/device-failed"


def test_a_download_that_never_arrives(phone, monkeypatch):
    monkeypatch.setenv("FAULT", "short")
    monkeypatch.setenv("DOWNLOAD", "lost")
    with pytest.raises(etx.VerificationError, match="output_0.bin has not arrived from the device after 2 seconds"):
        export(phone("devicefarm") | {"device_timeout": 2})


def test_outputs_are_not_trusted_without_statistics(phone, monkeypatch):
    monkeypatch.setenv("FAULT", "mute")
    with pytest.raises(etx.VerificationError, match="how often it ran"):
        export(phone())


def without(kernel, options):
    runner = options["executor_runner"]
    runner.write_text(runner.read_text().replace(f"::{kernel}", ""))
    return options


def test_the_preview_is_refused_at_once_if_the_runner_has_no_quantized_kernels(phone, cli):
    flags = [f"-O{key}={value}" for key, value in without("quantize", phone()).items()]
    cli("export", "gone.py:m", "-r", PREVIEW, "-o", "a.pte", *flags).assert_error(4, "quantized_ops_lib")


def test_the_preview_for_a_phone_has_no_xnnpack_and_a_missing_kernel_is_named(phone):
    options, large = without("dequantize_per_channel", phone()), torch.nn.Conv2d(16, 32, 3).eval()
    with pytest.warns(etx.EtxWarning, match=r"runner lacks quantized_decomposed::dequantize_per_channel.out\."):
        manifest = export(options, large, (torch.randn(1, 16, 24, 24),))
    assert (manifest["backends"], manifest["verification"]["status"]) == ([], "unverified")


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
