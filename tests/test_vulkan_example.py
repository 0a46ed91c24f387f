"""examples/etx-plugin-vulkan, whose programs nothing here can run. test_installed.py also installs it with pip."""

import re
from pathlib import Path

import torch

import etx

EXAMPLE = Path(__file__).parent.parent / "examples/etx-plugin-vulkan/etx_plugin_vulkan.py"


def test_the_example_lowers_to_vulkan_and_says_why_it_is_unverified(cli, install):
    install("vulkan", EXAMPLE.read_text())
    manifests = [
        cli("export", "demo:digits", "-r", f"vulkan/{name}", "-o", "a.pte", "--json").json for name in ("fp32", "fp16")
    ]
    for manifest in manifests:
        assert (manifest["backends"], manifest["delegation"]["fallback"]) == (["VulkanBackend"], [])
        assert manifest["verification"]["status"] == "unverified"
        assert "has no VulkanBackend" in manifest["verification"]["note"]
    assert manifests[0]["sha256"] != manifests[1]["sha256"]


def test_one_android_library_has_vulkan_and_xnnpack(cli, install):
    install("vulkan", EXAMPLE.read_text())
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4))
    result = etx.export(model, (torch.ones(1, 8),), "vulkan/fp32", keep_on_cpu=["1"], cpu_recipe="xnnpack/fp32")
    assert result.manifest["backends"] == ["VulkanBackend", "XnnpackBackend"]
    assert cli("bundle", result.save("a.pte"), "--for", "android", "-o", "app").code == 0
    assert re.findall("executorch-android[^:]*", Path("app/build.gradle.kts").read_text()) == [
        "executorch-android-vulkan"
    ]
