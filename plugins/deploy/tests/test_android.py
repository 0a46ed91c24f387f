"""The libraries of an Android bundle, and the programs that a bundle refuses.

Most programs here are XNNPACK's under another backend's name, since the bundle reads only their manifests.
"""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

import etx
from etx_plugin_deploy import libraries

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

SNAPDRAGON = {"soc": "SM8650", "htp_arch": "v75", "qnn_version": "2.51.0.260929"}
X = (torch.linspace(-1, 1, 8).reshape(1, 8),)


@pytest.fixture
def bundle(cli, digits):
    """``bundle(backends, *flags)`` bundles a program that claims those backends, with the CPU program's answers."""

    def run(backends, *flags, target="android", **recorded):
        manifest = digits.manifest | {"backends": backends, "backend": recorded}
        program, answers = etx.ExportResult(digits.buffer, manifest).save("a.pte"), digits.save("cpu.pte")
        return cli("bundle", program, "--for", target, "-o", "out", "--force", "--answers-from", answers, *flags)

    return run


def text_of(name):
    (path,) = Path("out").rglob(name)
    return path.read_text()


def dependencies():
    return [line.split('"')[1] for line in text_of("build.gradle.kts").splitlines() if " implementation(" in line]


def test_a_qualcomm_program_brings_its_runtime_and_checks_its_chip(bundle):
    outcome = bundle(["QnnBackend", "XnnpackBackend"], **SNAPDRAGON)
    assert (outcome.code, "warning" in outcome.err) == (0, False), outcome.err
    executorch = f"org.pytorch:executorch-android-qnn:{libraries.version()}"
    assert dependencies() == [executorch, "com.qualcomm.qti:qnn-runtime:2.51.0"]
    assert "useLegacyPackaging = true" in text_of("build.gradle.kts")
    used = ElementTree.fromstring(text_of("AndroidManifest.xml")).find("application/uses-native-library")
    assert "libcdsprpc.so" in used.attrib.values()
    assert all(words in text_of("Npu.kt") for words in ('SOC = "SM8650"', "libQnnHtpV75Skel.so", "ADSP_LIBRARY_PATH"))
    assert "Npu.prepare" in text_of("Model.kt")
    assert "only on the Snapdragon `SM8650`" in text_of("README.md")


@pytest.mark.parametrize("key", SNAPDRAGON)
@pytest.mark.parametrize("ending", ['")\nexec("x', "${x}", None])
def test_a_manifests_text_never_becomes_code(bundle, key, ending):
    recorded = SNAPDRAGON | {key: ending and SNAPDRAGON[key] + ending}
    bundle(["QnnBackend"], **recorded).assert_error(2, f"backend.{key}")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("backends", "target", "words"),
    [
        *((["CoreMLBackend"], target, ("Apple's systems", "Xcode")) for target in ("android", "cpp", "firmware")),
        *(
            ([name], to, (name, "--for android"))
            for name in ("QnnBackend", "VulkanBackend")
            for to in ("cpp", "firmware")
        ),
        (["QnnBackend", "VulkanBackend"], "android", ("no one Android library", "--android-library")),
        (["VgfBackend"], "android", ("none of ExecuTorch's Android libraries", "--android-library")),
        (["EthosUBackend"], "cpp", ("--for firmware",)),
    ],
)
def test_a_program_that_the_target_cannot_run_is_refused_by_cause(bundle, backends, target, words):
    bundle(backends, target=target).assert_error(2, *words)
    assert not Path("out").exists()


def test_the_users_own_library_takes_any_backend_that_android_can_have(bundle):
    own = ("--android-library", "com.mine:executorch:1.0")
    assert bundle(["VgfBackend"], *own).code == 0
    assert (dependencies(), "mavenLocal()" in text_of("settings.gradle.kts")) == ([own[1]], True)
    bundle(["CoreMLBackend"], *own).assert_error(2, "Apple's systems")
    bundle([], *own, core="cortex-m55").assert_error(2, "cortex-m55", "--for firmware")
    bundle([], *own, target="cpp").assert_error(2, "does not apply")
    bundle([], "--android-library", "executorch.aar").assert_error(2, "GROUP:NAME:VERSION")


def test_a_plugin_supplies_its_android_libraries(bundle, install):
    supplied = {"Acme": ["com.acme:executorch:2.0", "com.acme:driver:1"], "Text": "a:b:1", "Code": ['a:b:1")']}
    install("acme", f"@hook\ndef get_delegate(backend): return etx.Delegate(android_libraries={supplied}[backend])")
    outcome = bundle(["Acme", "XnnpackBackend"])
    assert (outcome.code, "warning" in outcome.err, dependencies()) == (0, False, supplied["Acme"])
    bundle(["Acme"], target="cpp").assert_error(2, "no installed plugin supplies")
    for backend in ("Text", "Code"):
        bundle([backend]).assert_error(1, "android_libraries")


def test_a_vulkan_program_is_run_on_the_phone_and_compared_if_a_cpu_program_gives_the_answers(cli, export):
    model = torch.nn.Linear(8, 4)
    recipe = etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[VulkanPartitioner()]))
    etx.export(model, X, recipe).save("gpu.pte")
    command = ("bundle", "gpu.pte", "--for", "android", "-o", "out", "--force", "--json")
    listing = cli(*command).json
    assert dependencies() == [f"org.pytorch:executorch-android-vulkan:{libraries.version()}"]
    assert listing["self_test_calls"] == 2
    assert all(words in str(listing["warnings"]) for words in ("compares no outputs", "no VulkanBackend", "unverified"))
    assert "fun loadsAndRuns" in text_of("ModelTest.kt")
    assert not list(Path("out").rglob("*output*.bin"))

    export(model, X, verify=True).save("cpu.pte")
    assert cli(*command, "--answers-from", "cpu.pte").json["warnings"] == []
    given, wanted = (np.fromfile(next(Path("out").rglob(f"call_1_{side}_0.bin")), "f4") for side in ("input", "output"))
    torch.testing.assert_close(torch.from_numpy(wanted), model(torch.from_numpy(given)))
    assert "sqnr >= 25.0" in text_of("ModelTest.kt")

    others = {
        "unverified": export(model, X, portable=True),
        "same weights": export(torch.nn.Linear(8, 4), X, portable=True, verify=True),
        "other tensors": export(model, (X[0][0],), portable=True, verify=True),
    }
    cpu = etx.ExportResult.read("cpu.pte")
    rounded = cpu.manifest | {"verification": cpu.manifest["verification"] | {"sqnr_db": 45.0}}
    for words, other in (others | {"less precise": etx.ExportResult(cpu.buffer, rounded)}).items():
        cli(*command, "--answers-from", other.save("other.pte")).assert_error(2, words)
