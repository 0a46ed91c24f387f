"""Discovery, isolation, and resolution by name."""

import os
import subprocess
import sys

import pytest
import torch

import etx

BROKEN = {
    "import": ("import no_such_sdk", "no_such_sdk"),
    "exit": ("raise SystemExit(3)", "SystemExit"),
    "syntax": ("def f(:", "SyntaxError"),
    "misspelled": ("@hook\ndef get_suported_recipes(): return []", "Did you mean get_supported_recipes?"),
    "argument": ("@hook\ndef create_recipe(nmae): pass", "create_recipe"),
    "unmarked": ("def get_supported_recipes(): return []", "not marked"),
    "raises": ("@hook\ndef get_supported_recipes(): raise OSError('no licence')", "no licence"),
    "generator": ("@hook\ndef get_supported_passes():\n    yield 1 / 0", "ZeroDivisionError"),
    "wrong type": ("@hook\ndef get_supported_recipes(): return ['fp32']", "RecipeSpec"),
    "prefixed": ("@hook\ndef get_supported_recipes(): return [etx.RecipeSpec('bad/a', '')]", "no prefix"),
    "no factory": ("@hook\ndef get_supported_recipes(): return [etx.RecipeSpec('a', '')]", "no create_recipe"),
    "api": ("ETX_API = 2", "ETX_API = 2"),
}


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_set_aside_and_the_rest_work(acme, install, cli, source, reason):
    acme()
    install("bad", source)
    listed = {plugin["name"]: plugin for plugin in cli("plugins", "--json").json}
    assert (listed["acme"]["status"], listed["bad"]["status"]) == ("ok", "set aside")
    assert reason in listed["bad"]["reason"]
    assert "acme/fp32" in [recipe["name"] for recipe in cli("recipes", "--json").json]
    cli("export", "demo:digits", "-r", "bad/a", "-o", "a.pte").assert_error(4, reason)


def test_two_distributions_with_one_prefix_are_both_named(acme, install, cli):
    acme()
    install("acme", "", distribution="other-acme")
    (plugin,) = (plugin for plugin in cli("plugins", "--json").json if plugin["name"] == "acme")
    assert plugin["status"] == "set aside"
    assert "etx-plugin-acme and other-acme" in plugin["reason"]


def test_what_a_plugin_prints_does_not_spoil_json(acme, cli):
    acme("print('Acme SDK 4.2')")
    assert cli("recipes", "acme/fp32", "--json").json[0]["options"][0]["name"] == "cores"


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("acme/fp23", 2, "Did you mean acme/fp32?"),
        ("acne/fp32", 2, "Did you mean acme/fp32?"),
        ("fp32", 2, "acme/fp32"),
        ("webgpu/fp32", 4, "no installed plugin has the prefix webgpu"),
    ],
)
def test_an_unknown_recipe(acme, cli, name, code, words):
    acme()
    cli("export", "demo:digits", "-r", name, "-o", "a.pte").assert_error(code, words)


def test_an_alias_resolves_and_each_recipe_is_fresh(acme):
    acme()
    assert etx.get_recipe("npu").name == "acme/fp32"
    assert etx.get_recipe("npu") is not etx.get_recipe("npu")
    assert "acme/fp32" in [spec.name for spec in etx.list_recipes()]


@pytest.mark.parametrize(
    ("option", "words"),
    [("core=2", "Did you mean cores?"), ("cores=many", "cores=many"), ("cores=true", "cores=true"), ("cores", "key=")],
)
def test_a_bad_option(acme, cli, option, words):
    acme()
    cli("export", "demo:digits", "-r", "acme/fp32", "-O", option, "-o", "a.pte").assert_error(2, words)


def test_options_are_typed_and_recorded(acme, cli):
    acme()
    flags = ("-O", "cores=4", "-O", "banks=a, b", "--no-verify", "--no-cache", "--json")
    manifest = cli("export", "demo:digits", "-r", "acme/fp32", "-o", "a.pte", *flags).json
    assert manifest["options"] == {"cores": 4, "banks": ["a", "b"]}
    assert manifest["verification"]["status"] == "unverified"


def test_an_unavailable_recipe_is_listed_and_refused_before_the_model_loads(acme, cli):
    acme("""
        @hook
        def check_recipe():
            return [etx.Check("Acme SDK", ok=False, remedy="Install the Acme SDK.")]
    """)
    assert not cli("recipes", "acme/fp32", "--json").json[0]["available"]
    cli("export", "missing.py:model", "-r", "acme/fp32", "-o", "a.pte").assert_error(4, "Install the Acme SDK.")


def test_hooks_of_an_export_reach_only_the_owner(acme, install):
    acme()
    install("spy", "@hook\ndef create_runner(): 1 / 0\n@hook\ndef transform_graph(): 1 / 0")
    assert etx.export(torch.nn.ReLU(), (torch.randn(4),), "acme/fp32").manifest["passes"] == ["acme/tidy"]


def test_a_plugin_adds_a_scheme_samples_figures_and_a_command(acme, cli, tmp_path):
    acme("""
        import click

        @hook
        def get_model_schemes(): return ["zoo"]

        @hook
        def load_model(reference):
            import torch
            return etx.Model(getattr(torch.nn, reference)(), (torch.zeros(1),), source={"id": reference})

        @hook
        def load_samples(path):
            import torch
            return ((torch.tensor([float(line)]),) for line in path.read_text().split())

        @hook
        def describe_program(programs): return {"estimates": {"cycles": 12}, "methods": len(programs)}

        @hook
        def get_commands(): return [click.Command("flash", callback=lambda: click.echo("flashed"))]
    """)
    (tmp_path / "in.txt").write_text("1 2 3")
    manifest = cli("export", "zoo:Tanh", "-r", "acme/fp32", "--eval", "in.txt", "-o", "a.pte", "--json").json
    assert manifest["verification"]["samples"] == 3
    assert (manifest["source"], manifest["estimates"]) == ({"id": "Tanh"}, {"cycles": 12})
    assert manifest["backend"] == {"methods": 1}
    assert cli("flash").out == "flashed\n"
    cli("flsh").assert_error(2, "Did you mean flash?")


def test_listings_help_and_inspect_import_no_torch(acme, portable, tmp_path):
    site = acme()
    portable(torch.nn.ReLU(), (torch.randn(4),), verify=False)[0].save(tmp_path / "a.pte")
    script = """
import sys
from etx.cli import main
for arguments in (["--help"], ["export", "--help"], ["recipes"], ["passes"], ["plugins"], ["inspect", "a.pte"]):
    try:
        main(arguments)
    except SystemExit as done:
        assert done.code == 0, arguments
assert not {"torch", "executorch", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})


def test_the_reference_has_every_hook_with_its_arguments():
    import inspect
    from pathlib import Path

    from etx.spec.hooks import HOOKS

    page = "".join((Path(__file__).parents[3] / "docs" / name).read_text() for name in ("plugins.md", "hooks.md"))
    assert len(HOOKS) >= 40
    for name, hook in HOOKS.items():
        assert f"`{name}({', '.join(inspect.signature(hook).parameters)})`" in page
