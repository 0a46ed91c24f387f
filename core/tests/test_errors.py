"""Codes, failures as JSON, sizes and ``--verbose``."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch

import etx

ROOT = Path(__file__).parents[2]
EXPORT = ("export", "demo:digits", "-o", "a.pte", "--max-samples", "2")


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        ((*EXPORT, "-r", "acme/fp23"), 2, "unknown-recipe"),
        ((*EXPORT, "-r", "other/fp32"), 4, "missing-plugin"),
        ((*EXPORT, "-r", "acme/fp32", "-O", "cores=many"), 2, "bad-option"),
        ((*EXPORT, "-r", "acme/fp32", "--pass", "common/glue"), 2, "unknown-pass"),
        ((*EXPORT, "-r", "acme/fp32", "--keep-on-cpu", "head"), 2, "unknown-module"),
        ((*EXPORT, "-r", "acme/fp32", "--min-sqnr", "190"), 3, "wrong-lowering"),
        (EXPORT, 2, "bad-usage"),
        (("inspect", "gone.pte"), 2, "missing-file"),
        (("cache", "info", "--colour"), 2, "bad-usage"),
        (("flsh",), 2, "unknown-command"),
    ],
)
def test_a_failure_is_json_on_request(acme, cli, arguments, status, code):
    acme()
    outcome = cli(*arguments, "--json")
    ((key, error),) = json.loads(outcome.out).items()
    assert (outcome.code, key, list(error), error["code"]) == (status, "error", ["code", "cause", "remedy"], code)
    assert error["cause"] in outcome.err
    assert error["remedy"]


def test_a_command_that_has_printed_its_json_gets_no_second_value(acme, cli):
    acme("""
        import click

        @click.command()
        @click.option("--json", is_flag=True)
        @click.option("--late", is_flag=True)
        def flash(json, late):
            if late:
                click.echo('{"flashed": 2}')
            raise etx.RunError("The board is gone.", "Plug it in.", code="acme/no-board")

        @hook
        def get_commands(): return [flash]
    """)
    assert json.loads(cli("flash", "--json").out)["error"]["code"] == "acme/no-board"
    assert json.loads(cli("flash", "--json", "--late").out) == {"flashed": 2}
    assert cli("flash").out == ""


def test_a_code_survives_pickling_and_each_kind_has_a_default():
    assert pickle.loads(pickle.dumps(etx.RunError("a", "b", code="crashed"))).code == "crashed"
    kinds = (etx.ExportError, etx.RunError, etx.UsageError, etx.VerificationError, etx.UnavailableError)
    assert len({kind("cause").code for kind in kinds}) == 5


def test_warnings_have_codes_and_a_plugins_plain_one_gets_the_default(acme):
    acme("""
        @hook
        def transform_graph(program, context):
            context.warn("Plain.")
            context.warnings.append("Appended.")
            context.warn("Coded.", code="acme/slow")
            return program
    """)
    with pytest.warns(etx.EtxWarning) as caught:
        manifest = etx.export(torch.nn.Dropout(), (torch.ones(2),), "acme/fp32", verify=False).manifest
    codes = [item.message.code for item in caught if item.category is etx.EtxWarning]
    assert codes == manifest["warning_codes"] == ["training-mode", "other", "other", "acme/slow"]
    assert manifest["warnings"][1:] == ["Plain.", "Appended.", "Coded."]


def test_the_docs_have_every_code_and_no_other():
    sources = "".join(
        path.read_text() for path in (*ROOT.glob("core/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py"))
    )
    used = set(re.findall(r'(?:(?<!-)\bcode ?= ?|_Blame\(\s*)"([a-z/-]+)"', sources)) | {
        "unknown-pass",
        "unknown-runner",
    }
    rows = [line.split("|")[1] for line in (ROOT / "docs/errors.md").read_text().splitlines() if line.startswith("| `")]
    assert set(re.findall(r"`([a-z/-]+)`", " ".join(rows))) == used


@pytest.mark.parametrize(
    ("text", "count"), [("500kB", 500_000), (" 2 GiB ", 2 << 30), ("1.5mb", 1_500_000), ("0", 0), (4096, 4096)]
)
def test_a_size(text, count):
    assert etx.parse_size(text) == count


@pytest.mark.parametrize("text", ["", "big", "1,5MB", "1,000", "1_000", "1 000 kB", "-1", "1.2.3", "5 parsecs", True])
def test_what_is_no_size(text):
    with pytest.raises(etx.UsageError, match="is not a size"):
        etx.parse_size(text)


@pytest.mark.parametrize("arguments", [("-v", *EXPORT), (*EXPORT, "--verbose")])
def test_verbose_shows_each_hook_that_a_plugin_has(acme, cli, arguments):
    acme()
    outcome = cli(*arguments, "-r", "acme/fp32", "--pass", "common/gelu", "--no-verify", "--json")
    assert outcome.json["recipe"] == "acme/fp32"
    assert [line for line in outcome.err.splitlines() if "name=" in line] == [
        "hook: acme: create_recipe(name=fp32)",
        "hook: acme: transform_graph(name=tidy)",
        "hook: common: transform_graph(name=gelu)",
    ]
    assert "hook: acme: get_supported_recipes()" in outcome.err
    assert "hook:" not in cli(*EXPORT, "-r", "acme/fp32", "--no-verify").err
