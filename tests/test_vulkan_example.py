"""examples/etx-plugin-vulkan, whose programs nothing here can run. test_installed.py also installs it with pip."""

from pathlib import Path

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
    assert cli("bundle", "a.pte", "--for", "android", "-o", "app").code == 0
    assert "executorch-android-vulkan" in Path("app/build.gradle.kts").read_text()
