"""Which plugins take part in an export, and in what order."""

import json

import pytest
import torch

import etx
from etx.registry import discovery

NOTES = """
@hook{options}
def check_methods(plan):
    plan.context.note(__name__)
"""


def noting(options=""):
    return NOTES.format(options=options)


def test_an_installed_plugin_takes_part_only_if_it_is_named(export):
    assert export(noting(), plugins=[], verify=False).manifest["notes"] == []
    manifest = export(plugins="p", verify=False).manifest
    assert (manifest["notes"], manifest["plugins"]) == (["etx_plugin_p"], ["p"])
    assert manifest["versions"]["etx-plugin-p"] == "1.0"


def test_the_owners_of_the_recipe_the_passes_and_the_model_take_part(acme, install):
    acme(noting())
    passes = "@hook\ndef get_supported_passes(): return [etx.PassSpec('a', '')]\n"
    install("passer", passes + "@hook\ndef transform_graph(program): return program" + noting())
    loader = "@hook\ndef load_model():\n    import torch\n    return etx.Model(torch.nn.ReLU(), (torch.ones(2),))"
    install("zoo", "@hook\ndef get_model_schemes(): return ['zoo']\n" + loader + noting())
    install("idle", noting())
    notes = etx.export("zoo:a", recipe="acme/fp32", passes=["passer/a"], verify=False).manifest["notes"]
    assert notes == ["etx_plugin_acme", "etx_plugin_passer", "etx_plugin_zoo"]
    notes = etx.export("zoo:a", recipe=etx.get_recipe("acme/fp32"), verify=False).manifest["notes"]
    assert notes == ["etx_plugin_acme", "etx_plugin_zoo"]


def test_tryfirst_and_trylast_order_the_plugins(export, install):
    for name, options in (("last", "(trylast=True)"), ("middle", ""), ("first", "(tryfirst=True)")):
        install(name, noting(options))
    notes = export(plugins=["last", "middle", "first", "middle"], verify=False).manifest["notes"]
    assert notes == ["etx_plugin_first", "etx_plugin_middle", "etx_plugin_last"]


def test_a_name_that_is_unknown_or_set_aside_is_refused(export, install):
    install("broken", "raise ValueError('no')")
    with pytest.raises(
        etx.UnavailableError, match="No plugin named brokn is installed.\nDid you mean broken"
    ) as raised:
        export(plugins=["brokn"])
    assert raised.value.code == "missing-plugin"
    with pytest.raises(etx.UnavailableError, match="set aside: ValueError: no") as raised:
        export(plugins=["broken"])
    assert raised.value.code == "plugin-set-aside"


def test_a_helper_with_the_name_of_an_export_hook_is_an_error_only_if_the_plugin_is_named(acme, export):
    acme("def check_model(path): raise AssertionError")
    assert export(recipe="acme/fp32", plugins=[], verify=False).manifest["recipe"] == "acme/fp32"
    with pytest.raises(etx.UnavailableError, match=r"check_model is not marked with @etx\.hookimpl"):
        export(plugins=["acme"])


def test_a_plugin_may_have_the_name_of_a_built_in(install, cli):
    recipes = "@hook\ndef get_supported_recipes(): return [etx.RecipeSpec('fp32', '')]\n"
    install("demo", recipes + "@hook\ndef create_recipe(): return etx.ExportRecipe()")
    assert etx.export("demo:digits", recipe="demo/fp32", verify=False).manifest["recipe"] == "demo/fp32"
    listed = [(item["built_in"], item["status"]) for item in cli("plugins", "--json").json if item["name"] == "demo"]
    assert listed == [(False, "ok"), (True, "ok")]


def test_each_built_in_has_its_entry_point():
    import pkgutil

    import etx_builtins

    packages = {module.name for module in pkgutil.iter_modules(etx_builtins.__path__)}
    assert {plugin.name for plugin in discovery.built_in_plugins()} == packages


def test_verify_takes_the_plugins_of_the_export_again(export, cli, tmp_path):
    source = "import torch\ndef model(): return torch.nn.ReLU(), (torch.randn(2, 4),)"
    (tmp_path / "net.py").write_text(source)
    export(noting(), torch.nn.ReLU()).save("a.pte")
    outcome = cli("verify", "a.pte", "net.py:model")
    assert outcome.code == 0
    assert "As at the export: --plugin p" in outcome.out
    assert "etx_plugin_p" in outcome.out
    manifest = tmp_path / "a.pte.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"plugins": ["gone"]}))
    outcome = cli("verify", "a.pte", "net.py:model")
    assert (outcome.code, "--plugin gone, which is not installed" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def check_methods(): raise KeyError('k')", "p plugin failed in check_methods: KeyError"),
        ("def wrap_build(proceed): proceed()", "p plugin failed in wrap_build: TypeError: it returned None"),
        ("def export_scope(): return 3", "p plugin failed in export_scope"),
        ("def finish_step(method): return method.program", "returned a ExportedProgram, and not the method"),
        ("def create_verifier(): return etx.Verifier(lambda job: 1 / 0)", "p plugin failed in its verifier"),
        ("def create_verifier(): return etx.Verifier(lambda job: {}, replaces_comparison=True)", "checked no samples"),
        ("def create_scorer(): return etx.Scorer()", "scorer failed: NotImplementedError"),
        ("def create_output_aligners(): return [etx.OutputAligner()]", "could not align the outputs"),
        (
            "def get_capture_rewrites(): return [etx.CaptureRewrite(['aten.relu.default'], "
            "lambda call: call.trace(lambda x: x.relu(), *call.node.args))]",
            "brings that operator back each time",
        ),
    ],
)
def test_a_faulty_hook_fails_the_export_as_a_fault_of_the_plugin(export, source, words):
    with pytest.raises(etx.ExportError, match=words) as raised:
        export(f"@hook\n{source}")
    assert raised.value.code == "plugin-failed"
