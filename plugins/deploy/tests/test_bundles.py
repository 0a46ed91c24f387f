"""``etx bundle``. What it writes is built and run, but for Android, whose library cannot be had."""

import dataclasses
import json
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import etx
from etx_plugin_deploy import libraries
from etx_plugin_deploy.bundle import firmware, names

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

LABELS = ['a "cat"', "back\\slash ??/", "*/ $x ${y}\n#error", "猫 🙂", "`|"]
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def run(*command, check=True):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False
    )
    assert done.returncode == 0 or not check, done.stdout
    return done


class Awkward(nn.Module):
    """It has state, a dynamic axis, and names that are keywords or macros, or alike once they are identifiers."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, len(LABELS))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, int, errno):
        scores = self.layer(self.total.add_((int * errno).sum(0)))
        return {"class": scores, "a-b": scores.argmax(), "a b": int * 2, "1 名": (errno - 1).log()}


def awkward(export, seed=0):
    torch.manual_seed(seed)
    length = {0: torch.export.Dim("length", max=12)}
    model = etx.Model(
        {"new": Awkward(), "reset": nn.ReLU()},
        {"new": (torch.rand(3, 4), torch.rand(3, 4)), "reset": (torch.ones(2),)},
        dynamic_shapes={"new": {"int": length, "errno": length}},
        source={"labels": LABELS, "preprocessing": {"mean": [0.5], "std": [0.25], "prompt": "```\n# <b>"}},
        files={"notes.txt": b"kept"},
    )
    return export(model)


@pytest.fixture(scope="module")
def program(export, tmp_path_factory):
    return awkward(export).save(tmp_path_factory.mktemp("program") / "3 little;std.pte")


@pytest.mark.parametrize("target", ["native", "aarch64"])
def test_a_cpp_bundle_builds_passes_and_fails_with_another_program(needs, cli, export, program, target):
    needs("cmake", "g++", "make", *["qemu-aarch64", "aarch64-linux-gnu-g++"] * (target == "aarch64"))
    folder = Path("my app's").absolute()
    assert cli("bundle", program, "--for", "cpp", "-o", "first").code == 0
    Path("first").rename(folder)
    run("cmake", "-S", folder, "-B", "b", *["--toolchain", "aarch64.cmake"] * (target == "aarch64"))
    assert "warning" not in run("cmake", "--build", "b").stdout
    log = run("ctest", "--test-dir", "b", "-V").stdout
    assert "100% tests passed" in log
    assert any(f"likeliest: {label.splitlines()[0]}" in log for label in LABELS)

    (bundled,) = folder.glob("*.pte")
    assert etx.load(bundled).file("notes.txt") == b"kept"
    bundled.write_bytes(awkward(export, seed=1).buffer)
    swapped = run("ctest", "--test-dir", "b", "-V", check=False)
    assert swapped.returncode
    assert re.search(r"FAILED .* is the file that was bundled", swapped.stdout)
    assert re.search(r"FAILED +call 1, class_output: SQNR", swapped.stdout)
    assert re.search(r"ok +call 1, a_b_2: the same", swapped.stdout)


def test_firmware_runs_its_self_test_in_the_memory_that_it_reserves(needs, cli, program):
    gcc, gxx = needs("gcc", "g++")
    assert cli("bundle", program, "--for", "firmware", "-o", "out").code == 0
    headers = sorted(Path("out").glob("*.h"))
    assert len(headers) == 3
    for header in headers:
        run(gcc, "-x", "c", "-std=c99", *STRICT, "-c", header, "-o", "unit.o")
        run(gxx, "-x", "c++", "-std=c++11", *STRICT, "-c", header, "-o", "unit.o")
    operators = Path("out/operators.txt").read_text().strip().split(",")
    assert "aten::argmax.out" in operators
    assert not any("sym_size" in name or "prim" in name for name in operators)

    root = libraries.folder(platform.machine(), print)
    flags = libraries.compiler_flags(root)
    linked = ["-Wl,--no-as-needed", *libraries.files(root), f"-Wl,-rpath,{root / 'lib'}"]
    run(gxx, "-Iout", *flags, Path(__file__).with_name("firmware.cpp"), *linked, "-o", "firmware")
    lines = subprocess.run(["./firmware"], capture_output=True, check=True).stdout.decode().split("\0")
    # It runs the self-test again without a reset, when the state is no longer the same.
    assert lines == ["0", "1", *LABELS, ""]


def test_firmware_for_a_microcontroller_with_integer_edges(needs, cli, program):
    (compiler,) = needs("arm-none-eabi-gcc")
    result = etx.ExportResult.read(program)
    manifest = json.loads(json.dumps(result.manifest))
    # As an NPU's program: it cannot run here, takes integers, and its export has recorded its answers.
    encoding = {"dtype": "int8", "scale": 0.25, "zero_point": -3, "min": -128, "max": 127}
    manifest["methods"] = {"reset": manifest["methods"]["reset"]}
    for side in ("inputs", "outputs"):
        manifest["methods"]["reset"][side][0] |= encoding
    manifest |= {"backends": ["NpuBackend"], "backend": {"memory": {"scratch_bytes": 640}}}
    dataclasses.replace(result, manifest=manifest).save("old.pte")
    assert "no self-test" in cli("bundle", "old.pte", "--for", "firmware", "-o", "old").err
    manifest["known_answers"] = {"reset": [[{"shape": [2], "base64": "Af8="}]] * 2}
    dataclasses.replace(result, manifest=manifest).save("npu.pte")
    cli("bundle", "npu.pte", "--for", "cpp", "-o", "out").assert_error(2, "NpuBackend", "--for firmware")
    assert cli("bundle", "npu.pte", "--for", "firmware", "-o", "out", "--json").json["self_test_calls"] == 2
    assert "  1,-1,\n" in Path("out/npu_self_test.h").read_text()
    Path("main.c").write_text(
        '#include "npu_program.h"\n#include "npu_self_test.h"\n'
        "typedef char sizes[NPU_RESET_METHOD_INPUT_INPUT_BYTES == 2 && NPU_BACKEND_SCRATCH_BYTES == 640 ? 1 : -1];\n"
        "typedef char zero[NPU_RESET_METHOD_OUTPUT_OUTPUT_ZERO_POINT == -3 ? 1 : -1];\n"
    )
    for source in ("main.c", *Path("out").glob("*.h"), *Path("old").glob("*.h")):
        for language in ("c", "c++"):
            run(compiler, "-mcpu=cortex-m55", "-x", language, *STRICT, "-Iout", "-c", source, "-o", "unit.o")


def test_an_android_module(cli, program):
    listed = cli("bundle", program, "--for", "android", "-o", "out", "--json").json["files"]
    assert all(Path("out", name).is_file() for name in listed)
    assert "src/main/assets/model_3_little_std/model_3_little_std.pte.files/notes.txt" in listed
    (wrapper,) = (path.read_text() for path in Path("out").rglob("Model.kt"))
    assert re.search(r"fun newMethod\(\s+intInput: Values<FloatArray>", wrapper)
    literals = re.findall(r'^ {12}("[^"$\n]*"),$', wrapper.partition("labels1() = ")[2], re.MULTILINE)
    assert list(map(json.loads, literals)) == LABELS
    assert f"executorch-android:{libraries.version()}" in Path("out/build.gradle.kts").read_text()
    readme = Path("out/README.md").read_text()
    assert "- `mean`: `[0.5]`" in readme
    assert "aten::argmax.out" in readme
    assert "\n# <b>" not in readme


def test_a_folder_is_not_overwritten_unasked(cli, digits):
    digits.save("digits.pte")
    np.savez("in.npz", x=np.full((3, 1, 8, 8), 0.5))
    Path("out").mkdir()
    for name in ("README.md", "mine.txt"):
        Path("out", name).write_text("mine")
    command = ["bundle", "digits.pte", "--for", "firmware", "-o"]
    cli(*command, "out").assert_error(2, "--force")
    cli(*command, "out/mine.txt/deeper", "--force").assert_error(2, "not a writable folder")
    cli(*command, "new", "--inputs", "absent.npz").assert_error(2, "absent.npz")
    assert Path("out/README.md").read_text() == "mine"
    assert not Path("new").exists()
    assert cli(*command, "out", "--force", "--inputs", "in.npz", "--json").json["self_test_calls"] == 3
    assert "5.00000000e-01f" in Path("out/digits_self_test.h").read_text()
    assert Path("out/README.md").read_text().startswith("# digits")
    assert Path("out/mine.txt").read_text() == "mine"
    assert not list(Path().rglob(".etx*"))


def test_what_a_target_cannot_take_is_refused_at_once(cli, export, module_of, monkeypatch):
    export(module_of(lambda self, x: x > 0), (torch.ones(2),), portable=True).save("mask.pte")
    cli("bundle", "mask.pte", "--for", "android", "-o", "out").assert_error(2, "output is bool")
    monkeypatch.setattr(firmware, "MOST_BYTES", 100)
    cli("bundle", "mask.pte", "--for", "firmware", "-o", "out").assert_error(2, "at most 100")
    Path("mask.pte.json").unlink()
    cli("bundle", "mask.pte", "--for", "cpp", "-o", "out").assert_error(2, "no manifest")


def test_identifiers():
    given = ["class", "Class", "pastKeys.0", "past_keys_0", "", "__x", "é9", "9", "class_input"]
    expected = ["class_input", "class_input_2", "past_keys_0", "past_keys_0_2", "input", "x", "e9", "input_9"]
    assert names.identifiers(given, "input") == [*expected, "class_input_3"]
    assert names.identifiers(["to_string", "a_1", "a1"], "method", names.camel) == ["toStringMethod", "a1", "a12"]
