"""docs/new-backend.md is followed as it is typed, with a real pip in a new environment."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parent.parent / "docs/new-backend.md").read_text()
WITH_CPP, _, WITHOUT_CPP = PAGE.partition("\n## Without C++\n")
EXECUTORCH, TORCH = (importlib.metadata.version(name).partition("+")[0] for name in ("executorch", "torch"))


class Terminal:
    """A shell in which the new environment is active. It borrows this environment's libraries."""

    def __init__(self, environment):
        self.folder, self.programs = environment.folder, environment.folder / "env/bin"
        self.variables = environment.variables | {"PATH": f"{self.programs}{os.pathsep}{os.environ['PATH']}"}
        for name in ("pytest", "nox"):  # A borrowed library comes without its command.
            (self.programs / name).write_text(f'#!/bin/sh\nexec python -m {name} "$@"\n')
            (self.programs / name).chmod(0o755)

    def type(self, commands, status=0):
        done = subprocess.run(["sh", "-ec", commands], cwd=self.folder, env=self.variables, capture_output=True)
        printed = (done.stdout + done.stderr).decode(errors="replace")
        assert done.returncode == status, f"{commands}\n{printed[-4000:]}"
        return printed

    def install(self, wheels, *names):
        self.type("pip install " + " ".join(f"'{next(wheels.glob(f'etx_{name}-*.whl'))}'" for name in names))

    def follow(self, text):
        """Run each shell block, and append each other block to the file that the line before it names."""
        printed = ""
        for lead, language, code in re.findall(r"([^\n]*)\n\n```(sh|python|cpp)\n(.*?)```", text, re.DOTALL):
            if language == "sh":
                printed += self.type(code)
            else:
                path = self.folder / re.search(r"`(etx-plugin-\S+)`", lead)[1]
                path.write_text(f"{path.read_text()}\n\n{code}")
        return printed


@pytest.fixture
def terminal(new_environment):
    return Terminal(new_environment())


def test_from_a_new_plugin_to_a_conforming_int8_backend_and_a_tested_bundle(terminal, wheels):
    if (missing := [name for name in ("g++", "cmake", "make") if not shutil.which(name)]) and not os.environ.get("CI"):
        pytest.skip(f"needs {' and '.join(missing)}")
    terminal.install(wheels, "core", "plugin_devkit", "plugin_deploy")
    printed = terminal.follow(WITH_CPP)
    assert re.search(r"passed on 200 evaluation samples \(executorch\).*\n +delegation +(\d+) of \1 operators", printed)
    assert "100% of the weights" in printed
    assert "14 passed" in printed
    assert re.search(r"^tanh +(- +)?delegated", printed, re.MULTILINE)
    assert re.search(r"^conv2d\S* +- +delegated", printed, re.MULTILINE), "The second column is int8."
    assert "acme conforms" in printed
    assert "100% tests passed, 0 tests failed out of 2" in printed


def test_the_route_without_cpp(terminal, wheels):
    terminal.install(wheels, "core", "plugin_devkit")
    printed = terminal.follow(WITHOUT_CPP)
    assert re.search(r"^tanh +delegated +delegated", printed, re.MULTILINE)


def test_the_scaffolds_noxfile_passes_and_asks_no_index_for_etx(terminal, wheels):
    """The new environment has no etx yet, and stands in for the one that nox would make for this ExecuTorch."""
    from etx_plugin_devkit import scaffold

    plugin = scaffold.write("acme", terminal.folder)
    terminal.variables |= {"PIP_LOG": str(terminal.folder / "pip.log"), "ETX_WHEELS": str(wheels)}
    listed = terminal.type("cd etx-plugin-acme; nox --list")
    assert re.findall(r"^\* tests\((\S+)\)", listed, re.MULTILINE) == ["1.5.1", "1.6.0"]
    if f'"{EXECUTORCH}": "{TORCH}"' not in (plugin / "noxfile.py").read_text():
        pytest.skip(f"the scaffold's matrix does not have torch {TORCH}")

    (plugin / ".nox").mkdir()
    (plugin / ".nox" / f"tests-{EXECUTORCH.replace('.', '-')}").symlink_to(terminal.folder / "env")
    nox = f"cd etx-plugin-acme; nox --reuse-venv=yes -s 'tests({EXECUTORCH})' -- --case linear"
    assert "Set ETX_WHEELS" in terminal.type(f"unset ETX_WHEELS; {nox}", status=1)
    printed = terminal.type(nox)
    assert "13 passed" in printed
    assert "acme conforms: 2 delegated" in printed
    searched = re.findall(r"location\(s\) to search for versions of (\S+):", (terminal.folder / "pip.log").read_text())
    assert "hatchling" in searched
    assert not [name for name in searched if name.startswith("etx")]
