"""What the workbench's commands may replace."""

from pathlib import Path

import pytest
import torch

from etx_plugin_workbench.report import page


@pytest.mark.parametrize(
    "arguments",
    [
        "compare models.py:sine -r toy/cpu --report index.html",
        "explain models.py:sine -r toy/cpu --report config.json",
        "explain models.py:sine -r toy/cpu -o mine.pt2",
        "explain models.py:sine -r toy/cpu -o new.pt2 --report new.pt2",
        "tune models.py:sine -r toy/cpu -o mine.pt2",
        "tune models.py:sine -r toy/cpu -o config",
        "tune models.py:sine -r toy/cpu -o new.pte --report new.pte.json",
        "batch --report etx.toml",
        "batch -o taken",
    ],
)
def test_another_kind_of_file_is_refused_before_any_work(toy, cli, arguments):
    Path("index.html").write_text('<!doctype html>\n<html lang="en"><head></head></html>')
    Path("config.json").write_text('{"hidden_size": 2}')
    Path("etx.toml").write_text('recipes = "toy/cpu"\nmodels.a.model = "models.py:sine"')
    Path("taken/a").mkdir(parents=True)
    for name in ("mine.pt2", "taken/a/toy-cpu.pte"):
        torch.save({"weight": torch.ones(2)}, name)
    files = [path for path in Path().rglob("*") if path.is_file()]
    before = list(map(Path.read_bytes, files))
    outcome = cli(*arguments.split(), "--json")
    outcome.assert_error(2)
    assert '"cannot-write"' in outcome.out
    assert list(map(Path.read_bytes, files)) == before


def test_a_report_replaces_a_report(toy, cli):
    page.write(Path("pages/report.html"), "compare", "earlier", [])
    assert cli("compare", "models.py:sine", "-r", "toy/cpu", "--report", "pages/").code == 0
    assert "models.py:sine" in Path("pages/report.html").read_text()
