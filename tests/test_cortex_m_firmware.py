"""A Cortex-M program's headers, with Arm's compiler."""

import os
import shutil
import subprocess

import pytest
import torch

import etx

FLAGS = {
    "m4": ["-mcpu=cortex-m4"],
    "m33": ["-mcpu=cortex-m33"],
    "m55": ["-mcpu=cortex-m55", "-mfloat-abi=hard"],
    "m55 without Helium": ["-mcpu=cortex-m55+nomve", "-mfloat-abi=hard"],
    "m7": ["-mcpu=cortex-m7", "-D__CORTEX_M=(7U)"],
    "m3": ["-mcpu=cortex-m3"],
}


pytestmark = pytest.mark.skipif(
    not shutil.which("arm-none-eabi-gcc") and not os.environ.get("CI"), reason="needs arm-none-eabi-gcc"
)


def bundle(cli, model, shape, core):
    x = torch.randn(shape)
    etx.export(model, (x,), f"arm/cortex-{core}-int8", calibration=[(x,)]).save("a.pte")
    assert cli("bundle", "a.pte", "--for", "firmware", "-o", "out").code == 0


def errors_with(*flags):
    command = ["arm-none-eabi-gcc", "-ffreestanding", "-mthumb", *flags, "-fsyntax-only", "-Wall", "-Werror"]
    return subprocess.run([*command, "-xc", "out/a_self_test.h"], capture_output=True, text=True).stderr


@pytest.mark.parametrize("layer", [torch.nn.ConvTranspose2d, torch.nn.Conv2d])
def test_a_transposed_convolution_stops_an_older_cmsis_nn(cli, tmp_path, layer):
    bundle(cli, layer(4, 4, 4, 2, 1), (1, 4, 6, 6), "m55")
    assert errors_with(*FLAGS["m55"]) == ""
    (include := tmp_path / "Include").mkdir()
    for name in ("arm_nn_math_types.h", "arm_nn_types.h", "arm_nnfunctions.h"):  # As in 7.0.0.
        (include / name).touch()
    is_stopped = "needs CMSIS-NN 8.0.0 or later" in errors_with(*FLAGS["m55"], f"-I{include}")
    assert is_stopped == (layer is torch.nn.ConvTranspose2d)
    (include / "arm_nn_types_flt.h").touch()
    assert errors_with(*FLAGS["m55"], f"-I{include}") == ""


@pytest.mark.parametrize("core", ["m4", "m55"])
def test_the_headers_compile_for_their_core_alone(cli, core):
    bundle(cli, torch.nn.Linear(16, 8), (4, 16), core)
    errors = {name: errors_with(*flags) for name, flags in FLAGS.items()}
    assert errors.pop(core) == ""
    assert all(f"The program is for the cortex-{core}" in text for text in errors.values())
    cli("bundle", "a.pte", "--for", "cpp", "-o", "app").assert_error(2, f"cortex-{core}", "--for firmware")
