"""A manifest grants nothing, and gives away no name of the user's."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import etx

ZOO = """
import pathlib

@hook
def get_model_schemes():
    return ["zoo"]

@hook
def load_model(options):
    import json, torch
    pathlib.Path("given.json").write_text(json.dumps(dict(options)))
    return etx.Model(torch.nn.ReLU(), (torch.linspace(-1, 1, 9),))
"""
LISTED = """
@hook
def get_reusable_model_options(scheme):
    return ["flip", "columns"]
"""
OPTIONS = {
    "size": "large",
    "flip": "true",
    "columns": "a,b",
    "trust_remote_code": "true",
    "allow_pickle": "1",
    "weights_only": "false",
    "builder": "other.py:build",
    "token": "hunter2",
}


def edit(file, **fields):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | fields))


@pytest.mark.parametrize(("source", "reused"), [("", ["size"]), (LISTED, ["flip", "columns"])], ids=["no list", "list"])
def test_verify_takes_only_harmless_model_options(cli, acme, source, reused):
    acme(ZOO + source)
    flags = [f"-M{name}={value}" for name, value in OPTIONS.items()]
    manifest = cli("export", "zoo:mine", *flags, "-r", "acme/fp32", "-o", "a.pte", "--json").json
    assert manifest["model_options"] == {name: OPTIONS[name] for name in reused}
    assert "hunter2" not in Path("a.pte.json").read_text()
    edit("a.pte.json", model_options=OPTIONS)  # As an earlier release wrote it.
    for model in ("zoo:mine", "zoo:other"):
        assert "-M trust_remote_code" in cli("verify", "a.pte", model).err
        assert json.loads(Path("given.json").read_text()) == manifest["model_options"]
    assert cli("verify", "a.pte", "zoo:mine", "-M", "trust_remote_code=true").code == 0
    assert json.loads(Path("given.json").read_text())["trust_remote_code"] == "true"


def test_a_saved_programs_runner_is_given_no_place_and_no_command(cli, install):
    source = """
        class Options(etx.Options):
            chip: str = "small"
            cores: int = 1
            host: str | None = None
            tool: str = "usual"
            on_device: bool = False

        given = []

        @hook
        def get_supported_recipes():
            return [etx.RecipeSpec("npu", "An NPU", Options)]

        @hook
        def create_recipe():
            return etx.ExportRecipe()

        @hook
        def create_runner(options):
            given.append(options.model_dump())
    """
    install("chip", source)
    options = {"chip": "large", "cores": 2, "host": "lab", "tool": "./run.sh", "on_device": True}
    etx.export(torch.nn.ReLU(), (torch.ones(2),), "chip/npu", options=options, verify=False).save("a.pte")
    etx.load("a.pte")
    assert sys.modules["etx_plugin_chip"].given == [options | {"host": None, "tool": "usual", "on_device": False}]


@pytest.mark.parametrize("model", ["m.pt2", "models.py:net"])
def test_the_names_of_stray_files_reach_only_the_terminal(cli, acme, models, model):
    acme()
    torch.export.save(torch.export.export(torch.nn.Linear(16, 2), (torch.rand(2, 16),)), "m.pt2")
    Path("secret-client").mkdir()
    for number in range(2):
        np.savez(f"secret-client/secret-{number}.npz", input=np.ones((2, 16)), secret_salaries=np.ones(2))
    Path("secret-client/secret-plan.txt").write_text("")
    for is_cached in (False, True):
        outcome = cli("export", model, "-r", "acme/fp32", "--eval", "secret-client", "-o", "a.pte", "--json")
        assert outcome.json["cached"] == is_cached
        assert "secret-plan.txt" in outcome.err
        assert "secret_salaries" in outcome.err
        assert outcome.json["warnings"][0].startswith("1 file among the samples")
        assert outcome.json["warning_codes"] == ["samples-ignored"] * 2
        assert "secret" not in Path("a.pte.json").read_text()
    with pytest.warns(etx.EtxWarning) as caught:
        result = etx.export(model, recipe="acme/fp32", evaluation="secret-client", verify=True)
    assert "secret-plan.txt" in str(caught[0].message)
    assert "secret" not in json.dumps(result.manifest)


def test_no_folder_reaches_a_manifest_through_a_plugin(cli, acme, models):
    acme("""
        @hook
        def transform_graph(program, context):
            import os
            context.note(f"Read {os.path.abspath('secret/deep/npu.ini')} for acme/tidy, and secret/in.npz.")
            return program
    """)
    Path("secret/deep").mkdir(parents=True)
    np.savez("secret/in.npz", input=np.ones((2, 16)))
    banks = f"banks=--config={Path('secret/a.ini').absolute()},secret/deep/b.ini"
    flags = ("-r", "acme/fp32", "-O", banks, "--eval", "secret/in.npz", "--no-verify", "-o", "a.pte", "--json")
    manifest = cli("export", "models.py:net", *flags).json
    assert manifest["notes"] == ["Read npu.ini for acme/tidy, and the evaluation data."]
    assert manifest["options"]["banks"] == ["--config=a.ini", "b.ini"]
