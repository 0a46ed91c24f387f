"""The C++ runner as Arm code, under QEMU."""

import shutil
import subprocess

import numpy as np
import pytest

import etx
from etx_plugin_deploy import libraries
from etx_plugin_deploy.runners import proof


def test_a_program_is_verified_on_fewer_samples_and_says_where(qemu, export):
    manifest = export("demo:digits", verify=True, runner="deploy/cortex-a76").manifest
    section = manifest["verification"]
    assert (section["status"], section["runner"], section["samples"]) == ("passed", "deploy/cortex-a76", 8)
    assert section["coverage"]["values"]
    assert "Cortex-A76" in section["note"]
    assert any("only 8 samples" in note for note in manifest["notes"])


def test_counts_repeat_and_dot_products_save_instructions(qemu, cli):
    def bench(core):
        return cli("bench", proof.FOLDER / "int8-static.pte", "--runner", f"deploy/{core}", "--json").json

    first, again, older = bench("cortex-a76"), bench("cortex-a76"), bench("cortex-a53")
    assert first["instructions"] == again["instructions"]
    # There are over 100,000 products, and no instruction does more than 16.
    assert 6_000 < first["instructions"] < older["instructions"]
    assert "not times" in first["note"]
    assert not [key for key in first if key.endswith("_ms")]


def test_armv9_has_sme_only_where_qemu_gets_it_right(qemu):
    runner = etx.get_runner("deploy/armv9")
    is_old = "version 7.2" in subprocess.run([qemu, "--version"], capture_output=True, text=True, check=True).stdout
    assert "without SME" in runner.note or not is_old


def test_an_emulator_with_a_wrong_answer_is_refused(qemu, tmp_path, monkeypatch):
    folder = shutil.copytree(proof.FOLDER, tmp_path / "proof")
    answers = dict(np.load(folder / "answers.npz"))
    answers["int8-dynamic.1"][3] *= -1
    np.savez(folder / "answers.npz", **answers)
    monkeypatch.setattr(proof, "FOLDER", folder)
    with pytest.raises(etx.UnavailableError, match="computes int8-dynamic wrongly") as caught:
        etx.get_runner("deploy/cortex-a53")
    assert caught.value.code == "deploy/wrong-emulator"


def test_missing_tools_come_with_their_install_lines(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    lines = ["apt install qemu-user", "conda-forge qemu-execve-aarch64", "apt install g++"]
    listed = {item["name"]: item for item in cli("runners", "--json").json}
    assert [name for name, item in listed.items() if item["available"]] == ["executorch"]
    assert all(line in cli("runners").out for line in lines)
    cli("bench", proof.FOLDER / "fp32.pte", "--runner", "deploy/armv9").assert_error(4, *lines)
    monkeypatch.setattr("etx_builtins.checking.commands.doctor._runtime", lambda: etx.Check("runtime", True))
    report = cli("doctor")
    assert report.code == 0
    assert all(line in report.out for line in lines)


def test_a_wheel_that_cannot_be_fetched(tmp_path, monkeypatch):
    for name, value in {"ETX_CACHE_DIR": tmp_path, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(etx.UnavailableError, match="PIP_FIND_LINKS"):
        libraries.folder("aarch64", print)
