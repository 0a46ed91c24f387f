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


@pytest.mark.parametrize("core", ["m4", "m55"])
def test_the_headers_compile_for_their_core_alone(cli, core):
    if not shutil.which("arm-none-eabi-gcc") and not os.environ.get("CI"):
        pytest.skip("needs arm-none-eabi-gcc")
    etx.export(torch.nn.Linear(16, 8), (x := torch.randn(4, 16),), f"arm/cortex-{core}-int8", calibration=[(x,)]).save(
        "a.pte"
    )
    assert cli("bundle", "a.pte", "--for", "firmware", "-o", "out").code == 0
    errors = {}
    for name, flags in FLAGS.items():
        command = ["arm-none-eabi-gcc", "-ffreestanding", "-mthumb", *flags, "-fsyntax-only", "-Wall", "-Werror"]
        errors[name] = subprocess.run([*command, "-xc", "out/a_self_test.h"], capture_output=True, text=True).stderr
    assert errors.pop(core) == ""
    assert all(f"The program is for the cortex-{core}" in text for text in errors.values())
    cli("bundle", "a.pte", "--for", "cpp", "-o", "app").assert_error(2, f"cortex-{core}", "--for firmware")
