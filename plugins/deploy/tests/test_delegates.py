"""The C++ runners and the bundles link a delegate that another plugin supplies."""

import json
import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import etx

pytestmark = pytest.mark.filterwarnings("ignore::etx.EtxWarning")

IMAGE = torch.linspace(0, 1, 64).reshape(1, 1, 8, 8)


def outputs(result, runner=None):
    return etx.Program(result.buffer, result.manifest, runner=runner)(IMAGE)


def ctest(folder, *flags):
    for command in (
        ["cmake", "-S", folder, "-B", "b", *flags],
        ["cmake", "--build", "b"],
        ["ctest", "--test-dir", "b"],
    ):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("field", ["library", "source_folder"])
def test_the_native_runner_links_a_library_or_builds_the_sources(native, acme, digits, field):
    acme.supply(field)
    assert_close(outputs(acme.result, native), outputs(digits, native))


def test_an_emulated_runner_builds_the_sources_and_says_when_there_are_none(qemu, acme, digits, monkeypatch):
    runner = etx.get_runner("deploy/cortex-a53")
    acme.supply("library", "source_folder")
    assert_close(outputs(acme.result, runner), outputs(digits, runner))
    monkeypatch.setattr(etx, "find_delegate", lambda backend: etx.Delegate(library=acme.library))
    with pytest.raises(etx.UnavailableError, match="no installed plugin supplies it for that processor"):
        outputs(acme.result, runner)


@pytest.mark.parametrize(
    ("source", "words"),
    [("int nothing;", "does not register AcmeNpuBackend"), ("#error no driver", "could not be built.*no driver")],
)
def test_a_runner_names_a_delegate_that_is_broken(native, acme, source, words):
    acme.supply("source_folder")
    (acme.sources / "src dir/acme.cpp").write_text(source)
    with pytest.raises(etx.EtxError, match=words):
        outputs(acme.result, native)


def test_a_cpp_bundle_builds_the_sources_for_arm(needs, qemu, cli, acme):
    needs("cmake", "make")
    acme.supply("library", "source_folder")
    assert cli("bundle", acme.result.save("acme.pte"), "--for", "cpp", "-o", "my app").code == 0
    assert "CMake compiles them" in Path("my app/README.md").read_text()
    assert "100% tests passed" in ctest("my app", "--toolchain", "aarch64.cmake")


def test_a_cpp_bundle_links_a_library_that_comes_without_sources(needs, cli, acme):
    needs("cmake", "make")
    acme.supply("library")
    outcome = cli("bundle", acme.result.save("acme.pte"), "--for", "cpp", "-o", "app")
    assert f"builds only for {platform.machine()}" in outcome.err
    assert "100% tests passed" in ctest("app")


def test_other_bundles_carry_the_sources_and_say_that_they_do_not_link_them(cli, acme):
    acme.supply("library", "source_folder")
    for target in ("firmware", "android"):
        listing = cli("bundle", acme.result.save("acme.pte"), "--for", target, "-o", target, "--json").json
        assert "delegates/acme_npu_backend/src dir/acme.cpp" in listing["files"]
        assert "AcmeNpuBackend" in json.dumps(listing["warnings"])
        assert "This bundle does not build them" in Path(target, "README.md").read_text()


def test_a_cpp_bundle_is_refused_if_nothing_can_be_linked(cli, acme):
    command = ["bundle", acme.result.save("acme.pte"), "--for", "cpp", "-o", "app"]
    cli(*command).assert_error(2, "AcmeNpuBackend", "no installed plugin supplies")
    acme.supply("source_folder")
    (acme.sources / "a;b.cpp").touch()
    cli(*command).assert_error(1, "'a;b.cpp' has a character")
    for source in acme.sources.rglob("*.cpp"):
        source.unlink()
    cli(*command).assert_error(1, "has no .cpp or .cc file")
    assert not Path("app").exists()
