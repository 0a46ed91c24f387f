import importlib.metadata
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
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        if borrow:
            (packages,) = (folder / "env").glob("lib/*/site-packages")
            for item in Path(site.getsitepackages()[0]).iterdir():
                if "etx" not in item.name and not (packages / item.name).exists():
                    (packages / item.name).symlink_to(item)
            # pip would write another release of a borrowed library through its link, so each is pinned.
            links = [item for item in packages.glob("*.dist-info") if item.is_symlink()]
            borrowed = [importlib.metadata.Distribution.at(item) for item in links]
            pins = [f"{item.name}=={item.version}\n" for item in borrowed if item.name not in ("pip", "setuptools")]
            (folder / "borrowed.txt").write_text("".join(pins))
            self.variables["PIP_CONSTRAINT"] = str(folder / "borrowed.txt")

    def run(self, program, *arguments):
        command = [self.folder / "env" / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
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
