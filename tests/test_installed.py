"""etx as users get it: installed by pip into an environment of its own, and used outside the checkout."""

import json
import re
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

STOCK_RUNTIME = """
import sys, torch
from executorch.runtime import Runtime
program = Runtime.get().load_program("d.pte")
method = program.load_method("forward")
one = torch.zeros(1, 1, 8, 8)
one[..., 3:5] = 1
print(int(method.execute([one])[0].argmax()), "etx" in sys.modules)
"""

ACME = """
import etx

ETX_API = 1

class Options(etx.Options):
    cores: int = 1

@etx.hookimpl
def get_supported_recipes():
    return [etx.RecipeSpec(name="fp32", summary="Acme NPU, float", options=Options, passes=("acme/tidy",))]

@etx.hookimpl
def create_recipe(name, options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    return etx.ExportRecipe(lowering_recipe=etx.LoweringRecipe(partitioners=[XnnpackPartitioner()]))

@etx.hookimpl
def get_supported_passes():
    return [etx.PassSpec(name="tidy", summary="Drop no-op casts", stage="aten")]

@etx.hookimpl
def transform_graph(name, program, context):
    return program
"""


ROUTES = {
    "folder": lambda wheels: [ROOT],
    "git": lambda wheels: [f"git+{ROOT.as_uri()}"],
    "wheels": lambda wheels: ["--find-links", wheels, "etx-plugin-xnnpack"],
}


@pytest.mark.parametrize(
    ("route", "libraries"),
    [
        ("folder", "borrowed"),
        pytest.param("git", "borrowed", marks=pytest.mark.slow),
        pytest.param("wheels", "borrowed", marks=pytest.mark.slow),
        pytest.param("folder", "downloaded", marks=pytest.mark.slow),
    ],
)
def test_the_demo_exports_and_runs_on_the_stock_runtime(new_environment, wheels, route, libraries):
    environment = new_environment(borrow=libraries == "borrowed")
    environment.run("pip", "install", "--no-compile", *ROUTES[route](wheels))
    assert environment.export("xnnpack/int8-static")["verification"]["status"] == "passed"
    assert environment.run("python", "-c", STOCK_RUNTIME).split() == ["1", "False"]


def plugin(folder, name, source):
    folder = folder / f"etx-plugin-{name}"
    folder.mkdir()
    (folder / f"etx_plugin_{name}.py").write_text(source)
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "etx-plugin-{name}"\nversion = "1"\ndependencies = ["etx-core"]\n'
        f'[project.entry-points.etx]\n{name} = "etx_plugin_{name}"\n'
    )
    return folder


@pytest.mark.slow
def test_an_outside_plugin_works_beside_a_broken_one_and_changes_no_other_export(new_environment, wheels, tmp_path):
    environment = new_environment()
    environment.run("pip", "install", "--find-links", wheels, "etx-plugin-xnnpack")
    before = environment.export("xnnpack/fp32", "--no-verify")["sha256"]
    environment.run("pip", "install", plugin(tmp_path, "acme", ACME), plugin(tmp_path, "bad", "import bad_sdk"))
    listed = {item["name"]: item for item in json.loads(environment.run("etx", "plugins", "--json"))}
    assert "No module named 'bad_sdk'" in listed["bad"]["reason"]
    manifest = environment.export("acme/fp32", "-O", "cores=2")
    assert (manifest["verification"]["status"], manifest["passes"]) == ("passed", ["acme/tidy"])
    assert environment.export("xnnpack/fp32", "--no-verify", "--no-cache")["sha256"] == before


def test_no_wheel_carries_a_path_or_needs_the_unrelated_etx_package(wheels):
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            (metadata,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA"))
        needs = [line.split()[1] for line in metadata.splitlines() if line.startswith("Requires-Dist:")]
        assert "file:" not in metadata
        assert all(need.startswith("etx-core") for need in needs if need.startswith("etx"))


def follow(page, environment):
    """Run a page's commands, and add its code to the files that the line before each block names."""
    blocks = re.findall(r"([^\n]*)\n\n```(sh|python|toml)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    printed = ""
    for lead, language, code in blocks:
        if language != "sh":
            path = environment.folder / "etx-plugin-acme" / re.search(r"`(\S+\.(?:py|toml))`", lead)[1]
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(f"\n\n{code}")
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = line.split()
            printed += environment.run(*(("python", "-m", program) if program == "pytest" else (program,)), *arguments)
    return printed


def test_a_short_rule_and_a_shared_pass_with_the_core_alone(new_environment, wheels):
    environment = new_environment()
    environment.run("pip", "install", "--find-links", wheels, "etx-core")
    assert "3 passed" in follow("passes.md", environment)
    plugins = json.loads(environment.run("etx", "plugins", "--json"))
    assert [plugin["name"] for plugin in plugins if not plugin["built_in"]] == ["acme", "common"]
    assert len((environment.folder / "etx-plugin-acme/acme_silu.py").read_text().strip().splitlines()) < 20


@pytest.mark.slow
def test_the_vulkan_example(new_environment, wheels):
    environment = new_environment()
    environment.run("pip", "install", "--find-links", wheels, ROOT / "examples" / "etx-plugin-vulkan")
    manifest = environment.export("vulkan/fp16")
    assert (manifest["backends"], manifest["verification"]["status"]) == (["VulkanBackend"], "unverified")
