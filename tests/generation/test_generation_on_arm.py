"""Generation as Arm code."""

import shutil

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral", "t5"])
def test_each_core_generates_the_hosts_tokens(cli, tiny, kind):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-g++")
    model = tiny(kind)
    assert cli("export", model.name, "-M", f"task={model.task}", "-r", "xnnpack/fp32", "-o", "m.pte").code == 0
    for core in ("deploy/cortex-a53", "deploy/cortex-a76", "deploy/armv9"):
        result = cli("generate", "m.pte", "Why is", "--raw", "--max-tokens", 32, "--runner", core, "--json").json
        assert result["tokens"] == model.greedy("Why is")
        assert result["decode_tokens_per_second"] is None
        assert cli("generate", "m.pte", "Why", "--max-tokens", 2, "--runner", core).err.endswith(": 2 tokens.\n")
        assert cli("verify", "m.pte", model.name, "--runner", core, "--json").json["kl_divergence"] < 1e-9
