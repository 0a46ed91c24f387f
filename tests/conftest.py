import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest


class Environment:
    """A new virtual environment. With ``borrow`` it sees this one's libraries, but not its copy of etx."""

    def __init__(self, folder, borrow):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        if borrow:
            (packages,) = (folder / "env").glob("lib/*/site-packages")
            for item in Path(site.getsitepackages()[0]).iterdir():
                if "etx" not in item.name and not (packages / item.name).exists():
                    (packages / item.name).symlink_to(item)

    def run(self, program, *arguments):
        command = [self.folder / "env" / "bin" / program, *arguments]
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    def export(self, recipe, *flags):
        return json.loads(self.run("etx", "export", "demo:digits", "-r", recipe, "-o", "d.pte", "--json", *flags))


@pytest.fixture
def new_environment(tmp_path):
    return lambda borrow=True: Environment(tmp_path, borrow)


@pytest.fixture
def wheels():
    folder = Path(__file__).parent.parent / "dist"
    assert list(folder.glob("etx_core-*.whl")), "Build the wheels first: nox -s build"
    return folder


@pytest.fixture
def runner_libraries():
    """Arm's runner reads a program back into a graph, which takes these."""
    return ["executorch.exir", "torchao.quantization.pt2e"]
